"""HDF5, behind the interface of `dataprovider.formats`. Begin with `format.py` and `nodes.py`.

h5py finds the bytes, and wherever it is safe the readers fetch them without it. Every way of
reading must give what h5py gives. A training job never imports this package, and so never loads
h5py.

- The scan: `storage` chooses a dataset's read path, and `stored` is what readers get of that.
- Reading: `boxes` hands a box to `chunks` or `through_h5py`. `varying` reads from the `heap`.
- Opening: `open_files`, and `remote_nodes` for a URL.
"""
