"""`Field(index=...)`: each sample takes a stored row of another dataset, which an index names.

The joined dataset is scanned as a part of its own, a *table*, whose samples are what the field can
deliver. So every option of a `Field` holds for a join. The part that joins it keeps only the index.
"""

import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from dataprovider.array_types import Array, Rows
from dataprovider.errors import ConfigError, DataError
from dataprovider.samples.field import Field
from dataprovider.samples.labels import Labels, read_labels
from dataprovider.samples.part import JOINED, Join, Part
from dataprovider.samples.planning import defaults
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.fields import ScannedField
from dataprovider.samples.planning.groups import has_key
from dataprovider.samples.planning.labels import field_reader
from dataprovider.samples.planning.parts import Site, Wanted, checksum_of, field_infos, scan_part
from dataprovider.samples.split_keys import SplitKeys, join_keys, keys_at, keys_of_field

T = TypeVar("T")

_CHUNKS_IN_A_BLOCK = 2  # The block's ends do not fall on theirs, so one more is decoded.


class _Place(NamedTuple):
    """Where a joined dataset is."""

    path: str
    group: str | None
    field: Field  # without its index


class Joiner:
    """Adds the joins to a source's parts.

    A table that many parts share is scanned once by each process. Those parts leave the scan
    without it, since each would carry a copy, and `with_shared_tables` puts it back.

    Args:
        serving_all: The joined fields that have one dataset for the whole source.
    """

    def __init__(self, serving_all: Iterable[Field]) -> None:
        self._serving_all = set(serving_all)
        self._shared: dict[Hashable, Any] = {}

    def add_joins(self, site: Site, part: Part, wanted: Wanted) -> None:
        """Complete a part that `scan_part` has made, which has passed over all joins."""
        if not part.n_rows:
            return
        for output, field in wanted.fields.items():
            if field.index:
                self._add_field(site, part, output, field)
        if part.joins:
            part.fields = _in_given_order(part, wanted)
        if wanted.label and wanted.label.index:
            part.labels = self._labels(site, part, wanted.label)
        if wanted.split_by and wanted.split_by.index:
            part.split_keys = self._split_keys(site, part, wanted.split_by)

    def with_shared_tables(self, part: Part, wanted: Wanted, examiner: Examiner) -> Part:
        """Return a copy of a part, with the tables that it has left the scan without."""
        joins = dict(part.joins)
        for output, join in joins.items():
            if join.shared_in is not None:
                field = wanted.fields[output]
                place = _Place(join.shared_in, None, field._with(index=None))
                table, _ = self._table(examiner, field, place, as_role="field")
                assert table
                joins[output] = replace(join, tables=(table,), shared_in=None)
        return replace(part, joins=joins)

    # The three uses of a join

    def _add_field(self, site: Site, part: Part, output: str, field: Field) -> None:
        place = self._place_of(site, field)
        table, scanned = self._table(site.examiner, field, place, as_role="field")
        rows = self._rows(site, part, field, table, scanned)
        if field.default is not None:  # It may be longer than any text that the table has.
            dtype = field.default.widened(scanned.info.dtype)
            scanned = replace(scanned, info=replace(scanned.info, dtype=dtype))
        part.fields = part.fields | field_infos({output: scanned})
        if scanned.open_type:
            part.open_types = part.open_types | {output: scanned.open_type}
        if table is None:
            part.joins = part.joins | {output: Join(rows, (), field.default)}
            if field.dtype is None and scanned.stand_in:
                part.lacks = part.lacks | {output: scanned.stand_in.lack}
            return

        join = Join(rows, (table,), field.default)
        if self._is_shared(field, place):
            join = Join(rows, (), field.default, shared_in=place.path)
        part.joins = part.joins | {output: join}
        _take_over(part, table, field, repr(output))
        if not part.grid:
            _size_for_the_order(part, table, rows[rows >= 0], field.reaches[0].length)

    def _labels(self, site: Site, part: Part, field: Field) -> Labels:
        place = self._place_of(site, field)
        table, scanned = self._table(site.examiner, field, place, as_role="label")
        rows = self._rows(site, part, field, table, scanned)
        labels = Labels([], None)
        codes = np.zeros(len(rows), np.int64)
        if table and table.labels:
            _take_over(part, table, field, "the label")
            labels = table.labels
            if labels.codes is not None:
                codes = labels.codes[rows].astype(np.int64)

        names = labels.names
        if field.default is not None:
            stand_in = read_labels(lambda _: _default_row(field), 1, f"{part.name}: default")
            codes[rows < 0] = len(names)
            names = [*names, *stand_in.among(None)]
        # A name that no row of this part leads to is none of its classes.
        used, codes = np.unique(codes, return_inverse=True)
        code_of: dict[Any, int] = {}
        new_codes = [code_of.setdefault(names[code], len(code_of)) for code in used.tolist()]
        codes = np.array(new_codes, np.min_scalar_type(len(code_of)))[codes]
        return Labels(list(code_of), codes if len(code_of) > 1 else None, labels.categories)

    def _split_keys(self, site: Site, part: Part, field: Field) -> SplitKeys | None:
        place = self._place_of(site, field)
        table, scanned = self._table(site.examiner, field, place, as_role="split_by")
        rows = self._rows(site, part, field, table, scanned)
        pieces = []
        if table and table.split_keys:
            _take_over(part, table, field, "split_by")
            pieces.append((keys_at(table.split_keys, rows[rows >= 0]), int((rows >= 0).sum())))
        if field.default is not None:
            pieces.append((keys_of_field(field)(lambda _: _default_row(field), 1, part.name), 1))
        keys = join_keys(pieces)
        assert keys
        return keys_at(keys, np.where(rows < 0, -1, (rows >= 0).cumsum() - 1))

    # Tables

    def _place_of(self, site: Site, field: Field) -> _Place:
        path = site.parallel.get(field, site.path)
        plain = field._with(index=None)
        if _is_from_the_root(field) or (field.values and field in self._serving_all):
            return _Place(path, None, plain)
        return _Place(path, site.group, site.with_keys(plain))

    def _is_shared(self, field: Field, place: _Place) -> bool:
        return place.group is None and (field in self._serving_all or _is_from_the_root(field))

    def _once(self, field: Field, place: _Place, role: str, work: Callable[[], T]) -> T:
        """Return `work()`. For a dataset that many parts share, the first result is kept."""
        if not self._is_shared(field, place):
            return work()
        key = (place.field, role, None if field in self._serving_all else place.path)
        if key not in self._shared:
            self._shared[key] = work()
        result: T = self._shared[key]
        return result

    def _table(
        self, examiner: Examiner, field: Field, place: _Place, as_role: str
    ) -> tuple[Part | None, ScannedField]:
        """Return the table and its field. There is no table if the default stands in for all."""
        if field.values and field.values.is_array:
            # A plain field may have the same values. The table is all of them, and no share.
            examiner = Examiner(examiner.context)

        def scan() -> tuple[Part | None, ScannedField]:
            scanned = defaults.find_field(examiner, place.field, place.path, place.group)
            if not scanned.axes:
                raise ConfigError(f"{field} has one value for {place.path}, and no rows to join.")
            if not scanned.n_rows and field.default is not None:
                scanned = defaults.absent(place.field, f"{place.path}: {scanned.name!r} is empty.")
            if scanned.is_absent:
                return None, scanned
            wanted = {
                "field": Wanted(fields={JOINED: place.field}),
                "label": Wanted(fields={}, label=place.field),
                "split_by": Wanted(fields={}, split_by=place.field),
            }
            return scan_part(Site(examiner, place.path, place.group), wanted[as_role]), scanned

        return self._once(field, place, as_role, scan)

    # Indices

    def _rows(
        self, site: Site, part: Part, field: Field, table: Part | None, scanned: ScannedField
    ) -> Rows:
        """Return the row of the table for each stored row of the part, or -1 for the default."""
        assert field.index
        rows = self._numbers(site, part, field.index)
        part.checksum = checksum_of([part.checksum, zlib.crc32(rows.tobytes())])
        if table is None:
            return np.full(len(rows), -1, np.int8)
        _check_rows(part.name, field, rows, scanned)
        _check_samples(part.name, field, rows, table)
        return rows.astype(np.min_scalar_type(-table.n_rows - 1))

    def _numbers(self, site: Site, part: Part, index: Field) -> Rows:
        """Return the value of an index for each stored row. All negative values become -1."""
        n_rows = part.n_rows
        if index.index is None:
            scanned = site.find(index)
            numbers = _read_index(site.examiner, scanned)
            # No sample starts beyond the end of a shorter dataset, so any row will do there.
            return np.pad(numbers, (0, n_rows - len(numbers)), "edge")

        place = self._place_of(site, index)
        table, scanned = self._table(site.examiner, index, place, as_role="field")
        rows = self._rows(site, part, index, table, scanned)
        numbers = np.full(n_rows, -1)
        if table:
            _take_over(part, table, index, "an index")
            of_table = self._once(index, place, "rows", lambda: _read_index(site.examiner, scanned))
            numbers = of_table[rows]
        if index.default is not None:
            numbers[rows < 0] = _as_row_numbers(f"The default of {index}", _default_row(index))
        return numbers


def _is_from_the_root(field: Field) -> bool:
    """Return whether a field names the same datasets in all groups of a file."""
    if field.values or has_key(field) or callable(field.row_splits):
        return False
    return all(name.startswith("/") for name in field.names_in_file)


def _default_row(field: Field) -> Array:
    assert field.default is not None
    return field.default.array[None]


def _in_given_order(part: Part, wanted: Wanted) -> dict[str, Any]:
    names = [f"{output}{end}" for output in wanted.fields for end in ("", "_mask", "_present")]
    return {name: part.fields[name] for name in names if name in part.fields}


def _size_for_the_order(part: Part, table: Part, rows: Rows, window: int) -> None:
    """Let the joined rows count in a shuffle window, each once, so that they fit the cache too.

    Saved states depend on these numbers, so they must never change.
    """
    table_row_bytes = table.row_bytes or 0
    n_used = min(len(np.unique(rows)) * window, table.n_rows)
    part.row_bytes = (part.row_bytes or 0) + -(-n_used * table_row_bytes // part.n_rows)

    # If neighbours join neighbours, a block is made long enough for a few of the table's chunks.
    steps = np.abs(np.diff(rows.astype(np.int64)))
    if table.chunk_rows > 1 and len(steps) and np.median(steps) <= 1:
        block_bytes = _CHUNKS_IN_A_BLOCK * table.chunk_rows * table_row_bytes
        least_rows = min(part.n_rows, block_bytes // max(1, part.row_bytes))
        part.chunk_rows *= max(1, -(-least_rows // part.chunk_rows))


def _take_over(part: Part, table: Part, field: Field, subject: str) -> None:
    """Let a part answer for a table's files and content, and for what its values mean."""
    part.checksum = checksum_of([part.checksum, table.n_rows, table.checksum])
    if not field.values:
        part.stamps = tuple(dict.fromkeys([*part.stamps, *table.stamps]))
    part.absent += table.absent
    renamed = {
        name.replace(repr(JOINED), subject, 1): meaning for name, meaning in table.meanings.items()
    }
    part.meanings = part.meanings | renamed
    for units in table.time_units:
        part.time_units += (replace(units, subject=units.subject.replace(repr(JOINED), subject)),)


def _read_index(examiner: Examiner, scanned: ScannedField) -> Rows:
    where = scanned.terms[0].where if scanned.terms else str(scanned.field)
    info = scanned.info
    if info.varies or info.dtype.kind not in "iuf" or any(length != 1 for length in info.shape):
        kind = "text" if info.dtype.kind in "US" else info.dtype
        raise DataError(
            f"{where} has rows of {kind} and the shape {info.shape}. An index needs one row number "
            "in each. Pick a column with Field(columns=...), or work the rows out and give them "
            "as index=Field(values=...)."
        )
    return _as_row_numbers(where, field_reader(examiner.context, scanned)(range(scanned.n_rows)))


def _as_row_numbers(where: str, stored: Array) -> Rows:
    """NaN, which is what an empty cell becomes, counts as negative."""
    stored = stored.ravel()
    if stored.dtype.kind == "f":
        stored = np.where(np.isnan(stored), -1, stored.astype(np.float64))
        if (is_fraction := stored != np.floor(stored)).any():
            row = int(is_fraction.argmax())
            raise DataError(f"{where} has {stored[row]} in row {row:,}, which is no row number.")
    is_huge = stored > 2.0**62  # Such a number must not wrap round to a negative one.
    numbers = np.where(is_huge | (stored < 0), 0, stored).astype(np.int64)
    numbers[stored < 0] = -1
    numbers[is_huge] = 2**62
    return numbers


def _check_rows(name: str, field: Field, rows: Rows, scanned: ScannedField) -> None:
    if field.default is None and (rows < 0).any():
        raise DataError(
            f"{_about(name, field, rows, rows < 0)} is negative or missing. Say what stands in for "
            f"{scanned.name!r} there, with Field(default=...)."
        )
    if (rows >= scanned.n_rows).any():
        cure = ""
        if rows.max() == scanned.n_rows and not (rows == 0).any():
            cure = " Rows count from 0, and this index seems to count from 1."
        raise DataError(
            f"{_about(name, field, rows, rows >= scanned.n_rows)} is out of range: "
            f"{scanned.name!r} has {scanned.n_rows:,} rows.{cure}"
        )


def _check_samples(name: str, field: Field, rows: Rows, table: Part) -> None:
    """Refuse a row at which the table has no sample."""
    first, stop = table.samples or (0, table.n_rows)
    is_used = rows >= 0
    if (is_beyond := is_used & ((rows < first) | (rows >= stop))).any():
        raise DataError(
            f"{_about(name, field, rows, is_beyond)} is out of range: its window or offset would "
            f"cross the edge of {field.dataset!r}. Give the field pad='edge' or pad='zero'."
        )
    for unwritten in table.unwritten:
        if unwritten.rows.reached_from(unwritten.reaches).has(rows[is_used, None]).any():
            raise DataError(
                f"{unwritten.where} has rows that were never written, and the index of {name} "
                "leads to some. Say what stands in for them with Field(default=...)."
            )
    if table.gaps:
        gaps = np.array(table.gaps)
        before_first = gaps.searchsorted(rows + min(0, table.reach[0]), "right")
        before_last = gaps.searchsorted(rows + max(0, table.reach[1]), "right")
        if (crosses := is_used & (before_first != before_last)).any():
            raise DataError(
                f"{_about(name, field, rows, crosses)} leads across a gap in the times of "
                f"{field.dataset!r}. Make the index negative there, and give a default."
            )


def _about(name: str, field: Field, rows: Rows, is_bad: Array) -> str:
    """Return the start of a sentence about the bad entries of an index."""
    assert field.index
    first = int(is_bad.argmax())
    index = field.index.values or repr(field.index.dataset)
    return (
        f"{name}: in {int(is_bad.sum()):,} rows, first with {rows[first]:,} in row {first:,}, "
        f"the index {index}"
    )
