"""The datasets behind one name of a field.

Most names are a dataset; some are a group, by a format's convention.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError, DataError, DataProviderError, combined, nearest, some
from dataprovider.formats import reads
from dataprovider.formats.info import DatasetInfo, Description
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.samples.conventions import categories, cells, cf, frames, names
from dataprovider.samples.field import UNSET, Field
from dataprovider.samples.origins.origin import TextCoding
from dataprovider.samples.packing import Packing, as_unsigned, is_unsigned
from dataprovider.samples.planning.examiner import Examiner
from dataprovider.samples.planning.row_types import RowType, as_tuple, row_type
from dataprovider.samples.rounding import fit_floats
from dataprovider.samples.stand_ins import LackingError


class ScannedTerm(Struct):
    """One dataset that a field draws on."""

    field: Field  # with the columns that it has in this dataset
    description: Description
    dataset: Dataset
    stored: DatasetInfo  # as the field sees it
    packing: Packing | None = None
    # the name of each code, and last the empty name of a missing one
    categories: Array | None = None
    category_numbers: Array | None = None  # likewise, if the categories are delivered as numbers
    # Of AnnData before 0.8: the order and the splits go by the codes, since saved states depend on
    # them.
    counts_as_codes: bool = False
    text: TextCoding | None = None  # of a frame's strings
    has_missing_numbers: bool = False  # as far as the scan had to find out; see `categories`
    may_become_floats: bool = False  # without rounding, should another file have missing numbers
    mask: DatasetInfo | None = None  # of a nullable array in which some values are missing
    by_name: bool = False  # its columns or codes were looked up in this file
    column: str | None = None  # its name, if it is a column of a frame

    @property
    def where(self) -> str:
        return self.stored.where

    @property
    def plain_field(self) -> Field:
        """The field, as it applies to the stored array.

        That has picked a converted member already.
        """
        if self.member:
            return self.field._with(columns=None)
        return self.field

    @property
    def member(self) -> str | None:
        """The member of records that the term picks, if that is converted, and so is read alone."""
        is_read_alone = self.categories is not None or self.text is not None
        if is_read_alone and isinstance(self.field.columns, str):
            return self.field.columns
        return None

    @property
    def stored_type(self) -> np.dtype[Any]:
        """The type of the values before they are converted."""
        if self.member is None:
            return self.stored.dtype
        return self.stored.dtype[self.member]

    def row_type(self, sample_axes: tuple[int, ...]) -> RowType:
        """Return the type and shape that the term delivers one stored row in."""
        return row_type(
            self.where, self.plain_field, self.dtype, self.stored.row_shape(*sample_axes)
        )

    @property
    def values_by_code(self) -> Array | None:
        """What each code is delivered as, if the term has categories."""
        if self.category_numbers is None:
            return self.categories
        return self.category_numbers

    @property
    def is_converted(self) -> bool:
        """Whether the stored array has other values than the dataset."""
        return any(
            step is not None for step in (self.packing, self.categories, self.text, self.mask)
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the stored array, which has its values unpacked and its codes named."""
        if self.packing:
            return self.packing.dtype
        if self.values_by_code is not None:
            return self.values_by_code.dtype
        dtype = self.stored_type
        if self.text and not self.text.is_usual:
            return np.dtype(f"U{dtype.itemsize}")
        if self.mask and dtype.kind in "biu":
            return np.dtype(np.float64)
        return dtype


def terms_of(examiner: Examiner, field: Field, node: Node) -> tuple[list[ScannedTerm], bool]:
    """Return the terms behind one name of a field, and whether they are to be stacked."""
    if isinstance(node, Dataset):
        if has_names(field) and cells.is_old_frame(node):
            return _of_old_anndata_frame(examiner, field, node)
        term = _of_dataset(examiner, field, node)
        if (older_categories := cells.older_categories_of(node, None)) is not None:
            term = _with_categories(term, np.ravel(older_categories.read()))
            term.counts_as_codes = True
        return [term], False
    if not isinstance(node, Group):
        raise ConfigError(f"{node.where} is not a dataset.")
    if frames.is_frame(node):
        frame = frames.frame_of(node.where, node)
        field = _with_levels_as_one_name(node.where, field, frame)
        is_one_column = isinstance(field.columns, str | int) or (
            field.columns is None and frames.is_series(node)
        )
        return _of_frame(examiner, field, node, frame), not is_one_column
    stored_categories = cells.values_of(node.child("categories"))
    if isinstance(node.child("codes"), Dataset) and stored_categories is not None:
        term = _of_dataset(examiner, field, node["codes"])
        return [_with_categories(term, np.ravel(stored_categories.read()))], False
    if str(names.attribute(node, "encoding-type")).startswith("nullable-"):
        return [_of_nullable(examiner, field, node)], False
    inside = [node.name_of(name) for name in node.first_names(100)]
    raise ConfigError(f"{node.where} is not a dataset. {nearest(node.name, inside)}")


def _with_categories(
    term: ScannedTerm, stored_categories: Array, member: str | None = None
) -> ScannedTerm:
    """Make a term of codes deliver their categories.

    `member` has the codes in a dataset of records.
    """
    term = replace(term, categories=categories.names_by_code(stored_categories), by_name=True)
    cast_kind = "" if term.field.dtype is None else term.field.dtype.kind
    if stored_categories.dtype.kind not in "biufcmM" or cast_kind in ("U", "S"):
        return term
    # The codes are only read here if they decide the type, or whether the cast is possible.
    if (cast_kind or stored_categories.dtype.kind) in "biu":
        term.has_missing_numbers = categories.has_missing_codes(term.dataset, member)
    term.may_become_floats = fit_floats(stored_categories)
    if term.has_missing_numbers and not term.may_become_floats:
        categories.refuse_rounding(term.where, term.field)
    term.category_numbers = categories.numbers_by_code(
        stored_categories, term.has_missing_numbers or cast_kind in ("f", "c")
    )
    return term


def _of_nullable(examiner: Examiner, field: Field, group: Group) -> ScannedTerm:
    """AnnData's nullable arrays have any value at all where their mask is true."""
    term = _of_dataset(examiner, field, group["values"])
    mask = examiner.describe(group["mask"])
    if mask.info.shape != term.stored.shape:
        raise DataError(
            f"{term.where} has the shape {term.stored.shape}, but its mask has {mask.info.shape}."
        )
    is_numeric = term.stored.dtype.kind in "biuf"
    if is_numeric and field.dtype is None:
        term.may_become_floats = all(map(fit_floats, categories.slabs_of(term.dataset)))
    if not any(slab.any() for slab in categories.slabs_of(group["mask"])):
        return term
    if is_numeric and not term.may_become_floats:
        categories.refuse_rounding(term.where, field)
    return replace(term, mask=mask.info, has_missing_numbers=is_numeric)


def _of_old_anndata_frame(
    examiner: Examiner, field: Field, records: Dataset
) -> tuple[list[ScannedTerm], bool]:
    """Members of records, of which some may be codes. See `cells`."""
    terms = []
    for member in map(str, as_tuple(field.columns)):
        term = _of_dataset(examiner, field._with(columns=member), records)
        if (stored_categories := cells.older_categories_of(records, member)) is not None:
            entries = np.ravel(stored_categories.read())
            # `obs` and `var` may have a member of one name. Like AnnData, go by whether the codes
            # fit.
            if all((codes < len(entries)).all() for codes in categories.slabs_of(records, member)):
                term = _with_categories(term, entries, member)
                term.counts_as_codes = True
        terms.append(term)
    if all(term.categories is None for term in terms):
        return [_of_dataset(examiner, field, records)], False
    return terms, isinstance(field.columns, tuple)


def _of_dataset(examiner: Examiner, field: Field, dataset: Dataset) -> ScannedTerm:
    description = examiner.describe(dataset)
    stored = description.info
    term = ScannedTerm(field, description, dataset, stored)
    is_opaque = stored.dtype.kind == "V" and not stored.dtype.names
    if is_opaque and field.ragged:
        term.stored = reads.seen_as_bytes(stored)
    if has_names(field) and not stored.dtype.names and (named := names.columns_of(dataset)):
        kind, column_names = named
        _need_rows_across(term.where, field, names.named_axis(kind))
        term.field = field._with(columns=places_of(term.where, field, column_names))
        term.by_name = True
    if field.unpack is not False and (misread := examiner.misread_source(dataset)):
        raise DataError(
            f"{term.where} is virtual, and so passes on only the stored numbers of its sources. "
            "But "
            f"{misread}. Read the sources themselves, or take the stored numbers with "
            "Field(unpack=False)."
        )
    attributes = cf.packing_attributes(dataset)
    term.packing = cf.packing_of(field, dataset, attributes)
    if not term.packing and field.unpack is None and is_unsigned(stored.dtype, attributes):
        term.stored = reads.seen_as(stored, as_unsigned(stored.dtype))
    return term


def _need_rows_across(where: str, field: Field, named_axis: int) -> None:
    """Names can pick columns of a matrix only if its rows run along the other axis."""
    if named_axis == 0 and field.sample_axis not in (1, -1, (1,), None):
        raise ConfigError(
            f"{where} has a gene in each row. To pick genes by name, add sample_axis=1."
        )
    if named_axis == 1 and field.sample_axis not in (UNSET, 0, (0,)):
        raise ConfigError(
            f"{where} has its columns on its second axis, "
            "so it can be read by their names only with rows along its "
            "first. Leave sample_axis out, or save a frame with format='table'."
        )


def has_names(field: Field) -> bool:
    """Return whether a field picks its columns by name."""
    return any(isinstance(column, str) for column in as_tuple(field.columns)[:1])


def places_of(where: str, field: Field, every: Sequence[str]) -> int | tuple[int, ...]:
    """Return a field's columns as indices, given the names of all columns in one file."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(every):
        places.setdefault(name, []).append(place)
    wanted = list(map(str, as_tuple(field.columns)))
    if missing := [name for name in wanted if name not in places]:
        more = f", nor {len(missing) - 1:,} more of those asked for" if len(missing) > 1 else ""
        message = f"{where} has no column {missing[0]!r}{more}. {nearest(missing[0], every)}"
        raise LackingError.of_columns(message, missing)
    if twice := [name for name in wanted if len(places[name]) > 1]:
        raise combined(
            [
                DataError(f"{where} has several columns named {name!r}. Give its index.")
                for name in twice
            ]
        )
    indices = tuple(places[name][0] for name in wanted)
    return indices if isinstance(field.columns, tuple) else indices[0]


def _with_levels_as_one_name(where: str, field: Field, frame: frames.Frame) -> Field:
    """Take `columns=("jet", "pt")` for one column, if the frame's names have so many levels."""
    levels = field.columns
    if not isinstance(levels, tuple) or not 1 < len(levels) == frame.n_levels:
        return field
    name = str(levels)
    if has_names(field):
        # Such a list can also have whole names, or those of the index.
        is_list = any(level in frame.columns or str(level).startswith("(") for level in levels)
        if is_list and name not in frame.columns:
            return field
        return field._with(columns=name)

    n_columns = len(frame.order)
    if not all(-n_columns <= int(level) < n_columns for level in levels):
        return field._with(columns=name)
    if field.has_tuple_for_columns and name in frame.columns:
        raise ConfigError(
            f"{where} has a column named {name}, and columns at those positions too. Write "
            f"columns={name!r} for that one column, or columns={list(levels)} for the positions."
        )
    return field


def _of_frame(
    examiner: Examiner, field: Field, group: Group, frame: frames.Frame
) -> list[ScannedTerm]:
    where = group.where
    try:
        wanted = _wanted_columns(where, field, frame)
    except DataProviderError:
        if frame.empty_index is None:
            raise
        # A frame without rows is passed over, whatever its columns are.
        wanted = [("index", frames.Column(frame.empty_index, None))]

    terms = []
    as_meant: dict[str, DatasetInfo] = {}  # each dataset, with the types that pandas means
    for column_name, column in wanted:
        if isinstance(column.place, int):
            _need_rows_across(where, field, 1)
        dataset = group[column.dataset]
        description = examiner.describe(dataset)
        if column.dataset not in as_meant:
            as_meant[column.dataset] = description.info
            dtype = frames.type_of(dataset)
            if dtype != description.info.dtype:
                as_meant[column.dataset] = reads.seen_as(description.info, dtype)
        stored = as_meant[column.dataset]
        term = ScannedTerm(
            field._with(columns=column.place), description, dataset, stored, column=column_name
        )
        value_type = stored.dtype[column.place] if isinstance(column.place, str) else stored.dtype
        if column.categories is not None:
            term = _with_categories(
                term, frames.values_in(where, group, column.categories), column.member
            )
        elif value_type.kind == "S":
            term.text = frames.text_coding_of(where, group, column)
            if field.dtype is not None and field.dtype.kind == "S":  # The strings stay undecoded.
                term.text = TextCoding("utf-8", "surrogateescape", term.text.missing)
        terms.append(term)
    return terms


def _refuse_names_on_one_level(where: str, given: list[str], frame: frames.Frame) -> None:
    for name in given:
        if name not in frame.columns and not name.startswith("("):
            raise DataError(
                f"{where} has its column names on {frame.n_levels} levels, and {name!r} is on one "
                f"level. Give whole tuples or positions, among {some(frame.order, 8)}."
            )


def _wanted_columns(
    where: str, field: Field, frame: frames.Frame
) -> list[tuple[str, frames.Column]]:
    """Return the name and the place of each column that a field delivers.

    Integers are names if the frame has columns of those names, and otherwise they are positions.
    """
    order = frame.order
    given: list[Any] = order if field.columns is None else np.atleast_1d(field.columns).tolist()
    if not given:
        raise DataError(f"{where} is a frame without columns.")
    if not all(str(name) in frame.columns for name in given):
        if not has_names(field):
            if not all(-len(order) <= position < len(order) for position in given):
                raise ConfigError(
                    f"{where} has {len(order):,} columns, which lack {field.columns}. "
                    f"{nearest('', order)}"
                )
            given = [order[position] for position in given]
        elif frame.n_levels > 1:
            _refuse_names_on_one_level(where, given, frame)
    places_of(where, field._with(columns=tuple(given)), list(frame.columns))

    counts = Counter(order)
    wanted = [(str(name), frame.columns[str(name)]) for name in given]
    for name, column in wanted:
        if counts[name] > 1:
            raise DataError(
                f"{where} has several columns named {name!r}. Rename them, and save it again."
            )
        if column.is_pickled:
            raise DataError(
                f"{where} has the column {name!r} as a pickle, which is never run. "
                "pandas stores all text of "
                "its fixed format so. Save the frame with format='table', or leave that column out."
            )
    return wanted
