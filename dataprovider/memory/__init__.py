"""Shared memory: segments, buckets and the block cache."""
