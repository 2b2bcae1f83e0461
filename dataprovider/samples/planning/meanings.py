"""What a field's values mean in one file, and what a user should be told of them."""

from collections.abc import Iterator, Mapping, Sequence

from dataprovider.formats.nodes import Dataset
from dataprovider.samples.conventions import names
from dataprovider.samples.meaning import Meaning
from dataprovider.samples.planning.fields import FoundField
from dataprovider.samples.planning.row_types import columns_of
from dataprovider.samples.planning.terms import FoundTerm


def meanings_of(subjects: Mapping[str, FoundField]) -> dict[str, Meaning]:
    """`subjects` has the fields and the label of one part, by what a message calls them."""
    meanings: dict[str, Meaning] = {}
    for subject, found in subjects.items():
        if columns := _all_columns(found):
            meanings[subject] = Meaning.of(columns[0], dict(enumerate(columns[1])))
            continue
        for index, term in enumerate(terms := _plain_terms(found)):
            own = subject if len(terms) == 1 else f"{subject} (dataset {index})"
            meanings |= {own + detail: meaning for detail, meaning in _of_term(found, term)}
            meanings |= {own + detail: meaning for detail, meaning in _of_netcdf(term.dataset)}
    return meanings


def _of_netcdf(dataset: Dataset) -> Iterator[tuple[str, Meaning]]:
    if len(dimensions := names.dimensions_of(dataset)) > 1:  # only files that use the same names are compared
        yield f" over {sorted(dimensions)}", Meaning.of("dimensions", dict(enumerate(dimensions)))


def of_split_keys(found: FoundField) -> dict[str, Meaning]:
    """A split that goes by codes keeps equal values together only if all files code them alike."""
    for term in found.terms:
        is_by_codes = term.counts_as_codes or term.categories is None
        member = term.field.columns if isinstance(term.field.columns, str) else None
        if is_by_codes and term.column is None and (codes := names.codes_of(term.dataset, member)):
            return {"split_by": Meaning.of(*codes, of_codes=True)}
    return {}


def _plain_terms(found: FoundField) -> list[FoundTerm]:
    """Those that are delivered by their numbers alone."""
    terms = [*found.terms, *(term for inner in found.inner.values() for term in inner.terms)]
    return [term for term in terms if not term.by_name and term.categories is None and term.column is None]


def _all_columns(found: FoundField) -> tuple[str, list[str]] | None:
    """Of a frame or a sparse matrix: the name of each column that is delivered."""
    terms = found.inner["values"].terms if found.bounds else found.terms
    if terms and terms[0].column is not None:
        return "columns", [term.column or "" for term in terms]
    if found.node is None or not (named := names.columns_of(found.node)) or len(named[1]) != found.n_columns:
        return None
    return named if found.sparse_columns is None else (named[0], [named[1][at] for at in found.sparse_columns])


def _of_term(found: FoundField, term: FoundTerm) -> Iterator[tuple[str, Meaning]]:
    dtype = term.examined.info.dtype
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
