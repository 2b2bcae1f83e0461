"""What a field's values mean in one file: the names of its codes, columns and dimensions.

The catalog compares these between files, since equal numbers must not mean different things.
"""

from collections.abc import Iterator, Mapping, Sequence

from dataprovider.samples.conventions import names
from dataprovider.samples.meaning import Meaning
from dataprovider.samples.planning.fields import ScannedField
from dataprovider.samples.planning.row_types import as_tuple, columns_of
from dataprovider.samples.planning.terms import ScannedTerm


def meanings_of(subjects: Mapping[str, ScannedField]) -> dict[str, Meaning]:
    """Return `Part.meanings`, given the fields and the label by what a message calls them."""
    meanings: dict[str, Meaning] = {}
    for subject, scanned in subjects.items():
        if columns := _named_columns(scanned):
            kind, column_names = columns
            meanings[subject] = Meaning.of(kind, dict(enumerate(column_names)))
            continue
        terms = _plain_terms(scanned)
        for index, term in enumerate(terms):
            term_subject = subject if len(terms) == 1 else f"{subject} (dataset {index})"
            for detail, meaning in _of_term(scanned, term):
                meanings[term_subject + detail] = meaning
    return meanings


def of_split_keys(scanned: ScannedField) -> dict[str, Meaning]:
    """A split that goes by codes keeps equal values together only if all files code them alike."""
    for term in scanned.terms:
        is_by_codes = term.counts_as_codes or term.categories is None
        if not is_by_codes or term.column is not None:
            continue
        member = term.field.columns if isinstance(term.field.columns, str) else None
        if codes := names.codes_of(term.dataset, member):
            return {"split_by": Meaning.of(*codes, of_codes=True)}
    return {}


def _plain_terms(scanned: ScannedField) -> list[ScannedTerm]:
    """Return the terms that are delivered by their numbers alone, with no name looked up."""
    terms = list(scanned.terms)
    for inner in scanned.inner.values():
        terms += inner.terms
    return [
        term
        for term in terms
        if not term.by_name and term.categories is None and term.column is None
    ]


def _named_columns(scanned: ScannedField) -> tuple[str, list[str]] | None:
    """Return a word for the columns of a frame or sparse matrix, and the delivered ones' names."""
    terms = scanned.value_terms
    if terms and terms[0].column is not None:
        return "columns", [term.column or "" for term in terms]
    named = None if scanned.node is None else names.columns_of(scanned.node)
    if named is None:
        return None
    kind, column_names = named
    if len(column_names) != scanned.n_columns:
        return None
    if scanned.sparse_columns is None:
        return named
    if max(scanned.sparse_columns) >= len(column_names):
        return None  # It lacks some columns, and the others were found by their names.
    return kind, [column_names[index] for index in scanned.sparse_columns]


def _of_term(scanned: ScannedField, term: ScannedTerm) -> Iterator[tuple[str, Meaning]]:
    """Yield each meaning with the words that tell it from the term's others."""
    picked = as_tuple(
        columns_of(term.field, term.stored.dtype, term.stored.row_shape(*scanned.axes))
    )
    picked_members = [column for column in picked if isinstance(column, str)]
    members: Sequence[str | None] = picked_members or term.description.info.dtype.names or [None]
    for index, member in enumerate(members):
        detail = "" if len(members) == 1 else f" (member {index})"
        if codes := names.codes_of(term.dataset, member):
            yield detail, Meaning.of(*codes, of_codes=True)
        elif columns := _delivered_columns(scanned, term, member, picked):
            yield detail, columns

    dimensions = names.dimensions_of(term.dataset)
    if len(dimensions) > 1:  # Only files that use the same names are compared.
        yield f" over {sorted(dimensions)}", Meaning.of("dimensions", dict(enumerate(dimensions)))


def _delivered_columns(
    scanned: ScannedField, term: ScannedTerm, member: str | None, picked: Sequence[int | str]
) -> Meaning | None:
    """Return the names of the columns in each row of a field, if a convention gives it any."""
    try:
        kind, column_names = names.columns_of(term.dataset, member) or ("", [])
    except ValueError:  # Only a pickle could tell the names.
        return None
    axis = names.named_axis(kind)
    if not column_names or axis in scanned.axes:
        return None
    if scanned.axes and scanned.field.ragged:  # The user has said that the columns differ by file.
        return None
    if scanned.axes or axis == 0:  # Otherwise `columns` picks along the other axis.
        indices = [
            index for index in picked if isinstance(index, int) and index < len(column_names)
        ]
        column_names = [column_names[index] for index in indices] or column_names
    return Meaning.of(kind, dict(enumerate(column_names)))
