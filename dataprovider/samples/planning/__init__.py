"""The planner: turns fields into views of stored arrays, for any format. Begin with `parts.py`.

It runs once for each file or group, during the scan, and sees only `dataprovider.formats`.
"""
