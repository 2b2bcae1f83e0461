"""`Field(values=...)`: values from outside the files, such as a column of a table.

`given.py` takes them from the user, and `shares.py` gives each part its share. The planner then
treats that share as one more dataset of the part.
"""
