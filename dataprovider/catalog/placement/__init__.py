"""Where the readers take each field from: a file's map, the block cache, or the source itself.

This is chosen once, at the start, and never changes a byte.
"""
