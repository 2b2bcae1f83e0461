"""Where each stored array comes from, and how a reader gets its rows. Begin with `read.py`."""
