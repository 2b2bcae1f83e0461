"""Shared memory: segments, buckets, read requests and the block cache."""
