"""A format outside the package: .npz files, with groups, and text in arrays of a fixed width."""

import zipfile
import zlib
from contextlib import contextmanager

import numpy as np

import dataprovider as dp
from dataprovider.formats import Dataset, DatasetInfo, Format, Group, varying_type


class NpzFormat(Format):
    suffixes = (".npz",)

    @contextmanager
    def archive(self, file):
        try:
            with self.access.open(file) as stream, zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise dp.DataError(f"{file.path} is not a whole .npz file: {error}") from None

    def open(self, path):
        file = self.access.stamp_of(path)
        with self.archive(file) as archive:
            infos = [self.info_of(path, file, archive, member) for member in archive.namelist()]
        return self.group(path, "", infos)

    def info_of(self, path, file, archive, member):
        with archive.open(member) as stream:
            np.lib.format.read_magic(stream)
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        dtype = varying_type(str) if dtype.kind == "U" else dtype
        chunks = tuple(max(1, length) for length in shape)
        return DatasetInfo(
            path, member.removesuffix(".npy"), dtype, shape, file, chunks, key=member
        )

    def group(self, path, prefix, infos):
        inside = {
            info.name.removeprefix(prefix): info for info in infos if info.name.startswith(prefix)
        }
        children = [self.dataset(info) for name, info in inside.items() if "/" not in name]
        folders = {name.partition("/")[0] for name in inside if "/" in name}
        children += [self.group(path, f"{prefix}{folder}/", infos) for folder in folders]
        return Group(self, path, prefix.rstrip("/") or "/", children)

    def dataset(self, info):
        return Dataset(self, info)

    def load(self, dataset):
        with self.archive(dataset.file) as archive, archive.open(dataset.key) as stream:
            return np.lib.format.read_array(stream)

    def read_box(self, dataset, box, out):
        out[...] = self.load(dataset)[np.ix_(*box)]

    def read_varying(self, dataset, rows):
        return self.load(dataset)[rows].astype(object)


class NpzSource(dp.FormatSource):
    format = NpzFormat


def write_npz(path, arrays):
    plain = {
        name: values.astype(str) if values.dtype.hasobject else values
        for name, values in arrays.items()
    }
    np.savez_compressed(path, **plain)
