"""What the commands `inspect` and `bench` need to know of HDF5."""
