"""HDF5. h5py finds the bytes, and wherever it is safe the readers fetch them without it.

`source` and `writer` import h5py only when they are used, since a training job never needs it.
"""
