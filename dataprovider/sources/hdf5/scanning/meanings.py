"""What a field's values mean in one file, and what a user should be told of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dataprovider.array_types import Array
from dataprovider.sources.hdf5.scanning import names
from dataprovider.sources.hdf5.scanning.fields import FoundField
from dataprovider.sources.hdf5.scanning.row_types import columns_of
from dataprovider.sources.hdf5.scanning.terms import FoundTerm
from dataprovider.sources.meaning import Meaning

_PACKED = (
    "its values are packed with scale_factor and add_offset, and a cast does not apply those. Use Field(unpack=True)."
)

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_GREGORIAN_FROM = 1582


def meanings_of(subjects: Mapping[str, FoundField]) -> dict[str, Meaning]:
    """`subjects` has the fields and the label of one part, by what a message calls them."""
    meanings: dict[str, Meaning] = {}
    unpacked_by_user = _with_their_scale(subjects)
    for subject, found in subjects.items():
        if columns := _all_columns(found):
            meanings[subject] = Meaning.of(columns[0], dict(enumerate(columns[1])))
            continue
        for index, term in enumerate(terms := _plain_terms(found)):
            own = subject if len(terms) == 1 else f"{subject} (dataset {index})"
            meanings |= {own + detail: meaning for detail, meaning in _of_term(found, term)}
            meanings |= {own + detail: meaning for detail, meaning in _of_netcdf(term.dataset)}
            told = term.stored.name in unpacked_by_user or _looks_unpacked(term) or term.packing
            if not told and (packing := names.packing_of(term.dataset)):
                scale = Meaning.of("scales", {0: "times {:g} plus {:g}".format(*packing)}, renaming_is_safe=True)
                meanings[f"{own}, which Field(unpack=True) would apply,"] = scale
    return meanings


def _of_netcdf(dataset: Any) -> Iterator[tuple[str, Meaning]]:
    if isinstance(units := names.attribute(dataset, "units"), str) and " since " in units:
        yield " (times)", Meaning.of("units", {0: units}, renaming_is_safe=True)
    if len(dimensions := names.dimensions_of(dataset)) > 1:  # only files that use the same names are compared
        yield f" over {sorted(dimensions)}", Meaning.of("dimensions", dict(enumerate(dimensions)))


def doubts_of(subjects: Mapping[str, FoundField]) -> Iterator[tuple[str, str]]:
    unpacked_by_user = _with_their_scale(subjects)
    for found in subjects.values():
        for term in _plain_terms(found):
            if _looks_unpacked(term) and term.stored.name not in unpacked_by_user and names.packing_of(term.dataset):
                yield term.where, _PACKED


def times_of(fields: Sequence[FoundField]) -> tuple[str, float, float, float] | None:
    """As in `Part`, from netCDF's coordinate along the first sample axis."""
    for found in fields:
        for dataset in (term.dataset for term in found.terms if found.axes and "DIMENSION_LIST" in term.dataset.attrs):
            for scale in dataset.dims[found.axis].values():
                units = names.attribute(scale, "units")
                if isinstance(units, str) and " since " in units and scale.dtype.kind in "iuf" and scale.size:
                    units, times = _on_one_clock(units, names.attribute(scale, "calendar"), scale[()].ravel())
                    return units, float(times[0]), float(times[-1]), float(np.diff(times).max(initial=0))
    return None


def _on_one_clock(units: str, calendar: object, times: Array) -> tuple[str, Array]:
    """Files of one series often count from dates of their own. What is not understood keeps its units."""
    unit, _, start = units.partition(" since ")
    with suppress(KeyError, ValueError):
        seconds, date = _SECONDS[unit.strip().lower().removesuffix("s")], datetime.fromisoformat(start.strip())
        if calendar in (None, "standard", "gregorian", "proleptic_gregorian") and date.year > _GREGORIAN_FROM:
            return "seconds", date.replace(tzinfo=date.tzinfo or UTC).timestamp() + seconds * times.astype(np.float64)
    return units, times.astype(np.float64)


def _plain_terms(found: FoundField) -> list[FoundTerm]:
    """Those that are delivered by their numbers alone."""
    terms = [*found.terms, *(term for inner in found.inner.values() for term in inner.terms)]
    return [term for term in terms if not term.by_name and term.categories is None and term.column is None]


def _with_their_scale(subjects: Mapping[str, FoundField]) -> set[str]:
    """The datasets whose scale the user asks for, and so applies."""
    names_given = {found.field.dataset for found in subjects.values() if found.field.attribute in names.PACKING}
    return {
        term.stored.name for found in subjects.values() for term in found.terms if found.field.dataset in names_given
    }


def _looks_unpacked(term: FoundTerm) -> bool:
    cast = term.field.dtype
    return not term.packing and cast is not None and cast.kind == "f" and term.stored.dtype.kind in "iu"


def _all_columns(found: FoundField) -> tuple[str, list[str]] | None:
    """Of a frame or a sparse matrix: the name of each column that is delivered."""
    terms = found.inner["values"].terms if found.bounds else found.terms
    if terms and terms[0].column is not None:
        return "columns", [term.column or "" for term in terms]
    if found.node is None or not (named := names.columns_of(found.node)) or len(named[1]) != found.n_columns:
        return None
    return named if found.sparse_columns is None else (named[0], [named[1][at] for at in found.sparse_columns])


def _of_term(found: FoundField, term: FoundTerm) -> Iterator[tuple[str, Meaning]]:
    dtype = term.examined.stored.dtype
    columns = columns_of(term.field, term.stored.dtype, term.stored.row_shape(*found.axes))
    picked = columns if isinstance(columns, tuple) else () if columns is None else (columns,)
    members: Sequence[str | None] = [each for each in picked if isinstance(each, str)] or dtype.names or (None,)
    for index, member in enumerate(members):
        detail = "" if len(members) == 1 else f" (member {index})"
        if codes := names.codes_of(term.dataset, member):
            yield detail, Meaning.of(*codes, of_codes=True)
        elif delivered := _delivered_columns(found, term, member, picked):
            yield detail, delivered


def _delivered_columns(
    found: FoundField, term: FoundTerm, member: str | None, picked: Sequence[int | str]
) -> Meaning | None:
    """Return the names of the columns in each row of a field, if the dataset's format has any."""
    try:
        kind, column_names = names.columns_of(term.dataset, member) or ("", [])
    except ValueError:  # names that only a pickle could tell
        return None
    axis = names.named_axis(kind)
    if not column_names or axis in found.axes:
        return None
    if found.axes and found.field.ragged:  # The user has said that the columns differ from file to file.
        return None
    if found.axes or axis == 0:  # Otherwise `columns` picks along the other axis.
        indices = [index for index in picked if isinstance(index, int) and index < len(column_names)]
        column_names = [column_names[index] for index in indices] or column_names
    return Meaning.of(kind, dict(enumerate(column_names)))
