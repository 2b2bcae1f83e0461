"""What a field's values mean in one file, and what a user should be told of them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dataprovider.sources.hdf5.field import Field
from dataprovider.sources.hdf5.scanning import names
from dataprovider.sources.hdf5.scanning.fields import FoundField, columns_of
from dataprovider.sources.meaning import Meaning

_PACKED = (
    "its values are packed with scale_factor and add_offset, and a cast does not apply those. Use Field(unpack=True)."
)


def meanings_of(subjects: Mapping[str, FoundField]) -> dict[str, Meaning]:
    """`subjects` has the fields and the label of one part, by what a message calls them."""
    found: dict[str, Meaning] = {}
    unpacked_by_user = _with_their_scale([each.field for each in subjects.values()])
    for subject, field in subjects.items():
        for index, dataset in enumerate(field.datasets):
            own = subject if len(field.datasets) == 1 else f"{subject} (dataset {index})"
            found |= {own + detail: meaning for detail, meaning in _of_dataset(field, dataset)}
            told = field.field.datasets[index] in unpacked_by_user or _looks_unpacked(field.field, dataset)
            if not told and (packing := names.packing_of(dataset)):
                scale = Meaning.of("scales", {0: "times {:g} plus {:g}".format(*packing)}, renaming_is_safe=True)
                found[f"{own}, which Field(unpack=True) would apply,"] = scale
    return found


def doubts_of(subjects: Mapping[str, FoundField]) -> Iterator[tuple[str, str]]:
    unpacked_by_user = _with_their_scale([each.field for each in subjects.values()])
    for found in subjects.values():
        for name, dataset, examined in zip(found.field.datasets, found.datasets, found.examined, strict=False):
            yield from examined.doubts
            if _looks_unpacked(found.field, dataset) and name not in unpacked_by_user and names.packing_of(dataset):
                yield f"{examined.stored.path}: {examined.stored.name!r}", _PACKED


def _with_their_scale(fields: list[Field]) -> set[str]:
    return {field.datasets[0] for field in fields if field.attribute in ("scale_factor", "add_offset")}


def _looks_unpacked(field: Field, dataset: Any) -> bool:
    return field.dtype is not None and field.dtype.kind == "f" and dataset.dtype.kind in "iu"


def _of_dataset(found: FoundField, dataset: Any) -> Iterator[tuple[str, Meaning]]:
    dtype = dataset.dtype.base
    columns = columns_of(found.field, dtype, found.examined[0].stored.row_shape(found.axis))
    picked = columns if isinstance(columns, tuple) else () if columns is None else (columns,)
    members = [each for each in picked if isinstance(each, str)] or list(dtype.names or [None])
    for index, member in enumerate(members):
        detail = "" if len(members) == 1 else f" (member {index})"
        if codes := names.codes_of(dataset, member):
            yield detail, Meaning.of(*codes)
        elif found.axis == 0 and not found.field.ragged and (named := names.columns_of(dataset, member)):
            kind, every = named
            indices = [each for each in picked if isinstance(each, int) and each < len(every)]
            yield detail, Meaning.of(kind, dict(enumerate(np.take(every, indices).tolist() if indices else every)))
