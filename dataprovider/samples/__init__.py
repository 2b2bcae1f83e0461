"""Samples, as made of stored arrays: which stored rows each one has, and how they become a batch.

Nothing here knows a file format, or whether the rows lie in a map, the cache or scratch memory.
"""
