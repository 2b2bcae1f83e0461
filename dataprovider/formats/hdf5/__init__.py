"""HDF5, behind the interface of `dataprovider.formats`. Begin with `format.py` and `nodes.py`.

h5py finds the bytes, and wherever it is safe the readers fetch them without it. Every way of reading
must give what h5py gives. A training job never imports this package, and so never loads h5py.
"""
