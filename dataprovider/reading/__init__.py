"""Read a span of batches: `plan_span` works out its rows, and `read_span` makes the batches.

A filler calls the first and a reader the second. With `n_readers=0`, the training job calls both.
"""
