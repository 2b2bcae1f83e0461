"""Zarr 2 and 3, sharded or not, local or by URL.

- `hierarchy` finds the metadata documents of a store, and `nodes` makes groups and datasets of
  them.
- `metadata` has zarr-python interpret an array's document, and sums that up as a `layout.Layout`.
- With that alone, `chunks` reads boxes. It finds inner chunks with `shards`, and decodes with
  `codecs`.
- `library` is the way back to zarr-python, for users' functions and for rare codecs.

Importing zarr takes half a second, and its reads take several times as long as the decoding. So
only `metadata` and `library` import it, and readers do without them for all common codecs.
"""
