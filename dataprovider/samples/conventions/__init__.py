"""What other programs mean by the groups and attributes that they write, in any format.

These are the conventions of netCDF and xarray (CF), AnnData, 10x, loom, pandas and MATLAB.
"""
