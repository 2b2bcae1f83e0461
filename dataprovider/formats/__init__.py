"""The interface between the package and a file format, such as HDF5 or Zarr.

A format describes the arrays in a file, and reads boxes of them. It knows nothing of fields,
samples or batches. The package builds those on top, in the same way for every format.

- While the files are scanned, the package calls `Format.open`, and looks at the `Group` and
  `Dataset` objects that it finds from there. It keeps a `DatasetInfo` of each dataset that it
  needs.
- Later, and in other processes, it hands such a `DatasetInfo` to `Format.read_box`.

`dataprovider.testing` checks a format against this interface.
"""

from dataprovider.formats.format import Format
from dataprovider.formats.info import Box, DatasetInfo, Description, varying_type
from dataprovider.formats.nodes import Dataset, Group

__all__ = ["Box", "Dataset", "DatasetInfo", "Description", "Format", "Group", "varying_type"]
