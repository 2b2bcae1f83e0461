"""netCDF files and xarray's stores, whose axes have names."""

import posixpath
from typing import Any

from dataprovider.formats.netcdf import RENAMED_PREFIX, SCALING_ATTRIBUTES
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.inspection import bookkeeping, held_out, outline, words
from dataprovider.inspection.choices import Choice, named, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.patterns import pictures, samples
from dataprovider.inspection.surveys import Survey, largest_of, places_of, surveys_of
from dataprovider.samples.conventions import names
from dataprovider.samples.field import Field

_LOOKED_AT = 32  # of the names in the root
_SAMPLES = frozenset(
    {"sample", "samples", "example", "examples", "instance", "batch", "trial", "trials", "event"}
    | {"events", "case", "cases", "patch", "patches"}
)
_ON_WINDOWS = (
    "For several steps in a sample, give the fields a window. "
    "With concatenate = true, it crosses files. "
    'Windows overlap, so a split then needs split_by = "range" or "file".'
)


def is_netcdf(root: Group, tree: Tree) -> bool:
    if "_NCProperties" in root.attrs:
        return True
    datasets = _first_datasets(root, tree)
    return any(
        "_Netcdf4Dimid" in dataset.attrs or dataset.is_bare_dimension for dataset in datasets
    )


def is_xarray(root: Group, tree: Tree) -> bool:
    """Go by Zarr's names of axes. HDF5's dimension scales are also used without any convention."""
    for dataset in _first_datasets(root, tree):
        uses_scales = "DIMENSION_LIST" in dataset.attrs or "CLASS" in dataset.attrs
        if not uses_scales and any(dataset.dimension_names):
            return True
    return False


def _first_datasets(root: Group, tree: Tree) -> list[Dataset]:
    nodes = map(root.child, list(tree)[:_LOOKED_AT])
    return [node for node in nodes if isinstance(node, Dataset)]


def bare_dimensions(root: Group, tree: Tree) -> set[str]:
    """Return the names that stand for a dimension, and for no variable."""
    if not is_netcdf(root, tree):
        return set()
    stored_names = list(outline.leaves(tree))
    stubs = {name for name in stored_names if getattr(root.child(name), "is_bare_dimension", False)}
    renamed = [name for name in stored_names if RENAMED_PREFIX in name]
    return stubs - {name.replace(RENAMED_PREFIX, "") for name in renamed}


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Samples run along a dimension that is named for them, or along time. Else it is open."""
    root = files.first
    variables = [
        survey
        for survey in surveys_of(files, places_of(files), outline.leaves(tree))
        if not bookkeeping.is_coordinate(root[survey.name])
        and not survey.name.endswith(bookkeeping.CELL_BOUNDS)
    ]
    fields_along: dict[str, list[Field]] = {}
    for survey in variables:
        for dimension, field in _along_each_dimension(root[survey.name], survey):
            fields_along.setdefault(dimension, []).append(field)
    for dimension in held_out.among(list(fields_along)):
        del fields_along[dimension]
    if not fields_along:
        return []

    choices = {
        dimension: Choice(f"a step along {dimension}", named(fields), notes=[_ON_WINDOWS])
        for dimension, fields in fields_along.items()
    }
    for_samples = [name for name in choices if _SAMPLES.intersection(words.last_words_of(name))]
    times = [
        name for name in choices if name not in for_samples and _is_time(name, root.child(name))
    ]
    if len(for_samples) == 1 and times:
        return usual_first([choices[name] for name in [*for_samples, *times]])

    likely = for_samples or times
    # If a likely dimension has only small variables, the samples may lie along another.
    offered = {field.dataset for fields in fields_along.values() for field in fields}
    main = largest_of(s for s in variables if s.name.replace(RENAMED_PREFIX, "") in offered)
    of_main = [name for name in choices if main.name in choices[name].fields]
    if likely and (not of_main or set(likely) & set(of_main) or _is_small(main, variables)):
        return [choices[name] for name in likely]
    rest = [choices[name] for name in dict.fromkeys([*likely, *choices])]
    if len(files.given) > 1 and len(rest) > 1 and not likely:
        return usual_first([samples.whole(variables), *rest])
    if not likely and main.rank > 1 and min(main.shapes[0]) >= outline.MANY:  # It is one map.
        patches = pictures.patches(main, variables)
        is_plain = pictures.is_picture(main, main.name, variables)
        return usual_first([patches, *rest]) if is_plain else [*rest, patches]
    return rest


def _is_small(main: Survey, variables: list[Survey]) -> bool:
    """Return whether the largest variable is no more than a constant map beside the others."""
    return main.nbytes <= 4 * sum(survey.nbytes for survey in variables if survey is not main)


def _along_each_dimension(dataset: Dataset, survey: Survey) -> list[tuple[str, Field]]:
    """Return the whole name of each dimension of a variable, and a field that runs along it."""
    # Unpacking gives the files one type, and a cast to their stored type would prevent it.
    options: dict[str, Any] = {}
    if len(survey.dtypes) > 1 and any(key in dataset.attrs for key in SCALING_ATTRIBUTES):
        options["unpack"] = True
    pairs = []
    for axis, dimension in enumerate(dataset.dimension_names):
        if dimension is None:
            continue
        name = posixpath.join(posixpath.dirname(survey.name), dimension)
        for coordinate in dataset.coordinates(axis)[:1]:  # It may lie in a group above.
            name = coordinate.stored_name.lstrip("/")
        field = survey.as_field(axis, **options)
        pairs.append((name, field._with(dataset=survey.name.replace(RENAMED_PREFIX, ""))))
    return pairs


def _is_time(name: str, coordinate: Node | None) -> bool:
    if "time" in name.lower():
        return True
    if not isinstance(coordinate, Dataset):
        return False
    counts_from_a_date = " since " in str(names.attribute(coordinate, "units"))
    return coordinate.dtype.kind == "M" or counts_from_a_date or coordinate.can_grow
