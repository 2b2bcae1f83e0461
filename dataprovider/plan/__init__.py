"""The order: a pure function from (epoch, rank, batch) to rows. NumPy only, and no I/O.

Saved states depend on every detail here. Any change to the rows that these modules produce breaks
them.
"""
