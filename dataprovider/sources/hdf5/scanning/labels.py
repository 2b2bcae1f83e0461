"""The labels of one part."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.errors import DataError
from dataprovider.sizes import MIB
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.reading import rows, varying
from dataprovider.sources.hdf5.scanning import order_sizes
from dataprovider.sources.hdf5.scanning.fields import FoundField, find_field
from dataprovider.sources.hdf5.scanning.storage import Examiner
from dataprovider.sources.hdf5.scanning.stored_arrays import stored_arrays
from dataprovider.sources.labels import Labels, read_labels
from dataprovider.sources.source import Part
from dataprovider.sources.stored_source import fill_views

Read = Callable[[range], Any]


def labels_of(examiner: Examiner, part: Part, found: FoundField, path: str, group: str | None) -> Labels:
    label, info = found.field, found.info
    if -1 in info.shape or info.nbytes > MIB:
        raise DataError(f"{part.name}: {label.dataset!r} has rows of shape {info.shape}, which cannot be labels.")
    read = reader_of(examiner.files, part, found)
    if label.dtype is not None and label.dtype.kind in "biu":
        uncast = find_field(examiner, label._with(dtype=np.dtype(np.float64)), path, group)
        read = _masking_losses(read, reader_of(examiner.files, part, uncast), label.dtype)
    if found.constant is None:
        return read_labels(read, part.n_rows, f"{part.name}: {label.dataset!r}", order_sizes.chunk_rows([found]))
    one = read_labels(read, 1, f"{part.name}: attribute {label.attribute!r}")
    if one.codes is not None:  # a one-hot attribute
        one.names.insert(0, one.names.pop(int(one.codes[0])))
    return Labels(one.names, None)


def reader_of(files: OpenFiles, part: Part, found: FoundField) -> Read:
    """A function that gives some rows of a field, while the part is being scanned."""
    layout, origins, _ = stored_arrays({"": found}, part.stamps)
    view, info = layout.views[""], found.info

    def read(own: range) -> Any:
        if info.varies:
            return varying.read_varying(files, origins[view.terms[0].array], own)

        def read_stored(arrays: Mapping[str, Array]) -> None:
            for name, target in arrays.items():
                rows.read_kept(files, origins[name], own, target)

        out = np.empty((len(own), *info.shape), info.dtype)
        with np.errstate(invalid="ignore"):
            fill_views(layout, [(view, out)], read_stored)
        return out

    return read


def _masking_losses(read: Read, read_uncast: Read, dtype: np.dtype[Any]) -> Read:
    """A cast turns NaN, and numbers that do not fit, into some class or other."""

    def read_masked(own: range) -> Array:
        whole = np.trunc(read_uncast(own))
        low, high = (-np.inf, np.inf) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.ma.masked_array(read(own), ~((low <= whole) & (whole <= high)))

    return read_masked
