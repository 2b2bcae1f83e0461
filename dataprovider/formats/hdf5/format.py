"""`Hdf5Format`: HDF5 behind the interface of `dataprovider.formats`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import h5py

from dataprovider.array_types import Array, Bytes, Rows
from dataprovider.files.access import FileAccess
from dataprovider.files.stamps import Stamp
from dataprovider.formats.format import Format, LinkTarget
from dataprovider.formats.hdf5 import addresses, boxes, links, problems
from dataprovider.formats.hdf5.chunks import ChunkReader
from dataprovider.formats.hdf5.nodes import Hdf5Group
from dataprovider.formats.hdf5.open_files import OpenFiles
from dataprovider.formats.hdf5.storage import StorageExaminer
from dataprovider.formats.hdf5.stored import stored_of
from dataprovider.formats.hdf5.varying import VaryingValues
from dataprovider.formats.info import Box, DatasetInfo
from dataprovider.memory.copying import as_bytes

# All parts share these chunks, which bounds the time and the memory of a scan. Listing one takes
# 4 µs and 24 bytes.
MAX_LISTED_CHUNKS = 1 << 21
_MIN_LISTED_CHUNKS = 64  # that a part may have, however many parts there are


class Hdf5Format(Format):
    """HDF5 files, and so also those of netCDF-4, MATLAB 7.3, AnnData, loom, NeXus and PyTables."""

    suffixes = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat", ".nxs")

    def __init__(self, access: FileAccess) -> None:
        super().__init__(access)
        self.files = OpenFiles(access)

    def open(self, path: str) -> Hdf5Group:
        most_chunks = max(_MIN_LISTED_CHUNKS, MAX_LISTED_CHUNKS // self.n_parts)
        return Hdf5Group(
            self, StorageExaminer(self.files, most_chunks), path, "/", self.files.file(path)
        )

    def read_box(self, dataset: DatasetInfo, box: Box, out: Array) -> None:
        boxes.read_box(self.files, stored_of(dataset), box, out)

    def read_rows(self, dataset: DatasetInfo, rows: Rows, out: Array) -> bool:
        stored = stored_of(dataset)
        if stored.read_path != "chunks" or dataset.chunk_length(0) != 1:
            return False
        chunks = ChunkReader(self.files, stored, out.nbytes)
        for place in chunks.read_ordinary(rows, as_bytes(out)):
            chunks.read_row(int(rows[place]), out[place : place + 1])
        return True

    def read_varying(self, dataset: DatasetInfo, rows: Rows | range) -> Array:
        return self._varying(dataset).read_objects(rows)

    def read_end_to_end(self, dataset: DatasetInfo, rows: range) -> tuple[Bytes, Rows] | None:
        return self._varying(dataset).read_from_heap(rows)

    def locate_varying(self, dataset: DatasetInfo, rows: range) -> tuple[Rows, Rows] | None:
        return self._varying(dataset).locate_in_file(rows)

    def measure_varying(self, dataset: DatasetInfo, rows: range) -> Rows | None:
        if stored_of(dataset).references is None:
            return None
        _, sizes = self._varying(dataset).read_references(rows)
        return sizes

    def _varying(self, dataset: DatasetInfo) -> VaryingValues:
        return VaryingValues(self, self.files, stored_of(dataset))

    def will_read(self, dataset: DatasetInfo, box: Box, keep: bool) -> None:
        if stored_of(dataset).references is None:
            boxes.announce(self.files, stored_of(dataset), box, keep)
            return
        # Reading the references may be broken off, and so takes the files' second opening.
        scout = Hdf5Format(self.access)
        scout.files = self.files.scout
        scout._varying(dataset).announce(box, keep)

    def extents(self, dataset: DatasetInfo, file_numbers: Mapping[Stamp, int]) -> Rows | None:
        return addresses.extents_of(stored_of(dataset), file_numbers)

    def clear(self) -> None:
        self.files.clear()

    def recognises(self, path: str) -> bool:
        """Go by the name first, so that a damaged file is reported and not passed over."""
        if super().recognises(path):
            return True
        return os.access(path, os.R_OK) and bool(h5py.is_hdf5(path))

    def follow_links(self, path: str, names: Sequence[str]) -> dict[str, LinkTarget]:
        follower = links.LinkFollower(self.files.file(path), path)
        return {name: follower.follow(name) for name in names}

    def explain(self, error: BaseException) -> str:
        return problems.explain(error)

    def checked(self) -> AbstractContextManager[None]:
        return self.files.confirmed()
