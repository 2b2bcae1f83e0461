"""Shared memory: segments, buckets and the batches in them, and the block cache."""
