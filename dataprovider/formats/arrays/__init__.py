"""Plain arrays as a format: .npy files, raw files, memory maps and arrays in memory.

`array_file` and `memmaps` say where an array's values lie, and `format` reads them from there.
"""
