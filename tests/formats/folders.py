"""A format outside the package: a folder with a file of raw values for each array, and an index."""

import json

import numpy as np

import dataprovider as dp
from dataprovider.formats import Dataset, DatasetInfo, Format, Group


class FolderFormat(Format):
    suffixes = (".raw",)
    is_folder = True

    def stamp_of(self, path):
        return self.access.stamp_of(f"{path}/index.json")

    def open(self, path):
        with self.access.open(self.access.stamp_of(f"{path}/index.json")) as stream:
            index = json.load(stream)
        infos = [self.info_of(path, name, **entry) for name, entry in index.items()]
        return Group(self, path, children=[Dataset(self, info) for info in infos])

    def info_of(self, path, name, dtype, shape):
        file = self.access.stamp_of(f"{path}/{name}")
        return DatasetInfo(path, name, np.dtype(dtype), tuple(shape), file, offset=0)


class FolderSource(dp.FormatSource):
    format = FolderFormat


def write_folder(path, arrays):
    path.mkdir()
    index = {}
    for name, values in arrays.items():
        values.tofile(path / name)
        index[name] = {"dtype": values.dtype.str, "shape": values.shape}
    (path / "index.json").write_text(json.dumps(index))
