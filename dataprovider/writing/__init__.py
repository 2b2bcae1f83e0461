"""`H5Writer`, and the datasets that it makes."""
