"""What a sample is in the formats that say so: AnnData, 10x, loom, pandas, netCDF, xarray and
MATLAB.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from dataprovider.errors import some
from dataprovider.formats.format import Format
from dataprovider.formats.netcdf import RENAMED_PREFIX, SCALING_ATTRIBUTES
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice, Survey, named, surveys_of
from dataprovider.inspection.outline import Tree
from dataprovider.samples.conventions import frames, names, sparse
from dataprovider.samples.field import Field

_SPARSE = {"data", "indices", "indptr"}


def format_of(format: Format, path: str, tree: Tree) -> str | None:
    file = format.open(path)
    signs = {
        "MATLAB": _is_matlab(format, path),
        "AnnData": "X" in tree
        and ("obs" in tree or names.attribute(file, "encoding-type") == "anndata"),
        "loom": {"matrix", "col_attrs", "row_attrs"} <= tree.keys(),
        "10x": any(_SPARSE | {"barcodes"} <= branch.keys() for branch in tree.values()),
        "pandas": any(_frames(file, tree)),
        "netCDF": "_NCProperties" in file.attrs
        or any(_is_netcdf_dimension(file.child(name)) for name in list(tree)[:32]),
        "xarray": any(_has_dimension_names(file.child(name)) for name in list(tree)[:32]),
    }
    return next((name for name, found in signs.items() if found), None)


def choices_of(format: Format, paths: Sequence[str], tree: Tree) -> list[Choice]:
    """Empty if the files follow no convention, and several if it leaves the sample open."""
    file, places = format.open(paths[0]), [(path, None) for path in paths]
    match format_of(format, paths[0], tree):
        case "AnnData":
            return [
                Choice("a cell: a row of X", {"X": Field("X")}, notes=_labels_of_cells(file, tree))
            ]
        case "loom":
            fields = {"matrix": Field("matrix", sample_axis=1)}
            return [Choice("a cell: a column of matrix", fields, notes=_labels("col_attrs", tree))]
        case "pandas":
            return [_of_frame(name, file[name]) for name in _frames(file, tree)]
        case "netCDF" | "xarray":
            return _of_netcdf(file, surveys_of(format, places, outline.leaves(tree)))
        case "MATLAB":
            return _of_matlab(surveys_of(format, places, outline.leaves(tree)))
    matrices = [name for name in _groups_with(_SPARSE, tree) if sparse.shape_of(file[name])]
    return [
        Choice(
            f"{'a cell' if 'barcodes' in file[name] else 'a row'} of the sparse {name}",
            {name: Field(name)},
        )
        for name in matrices[: outline.MANY]
    ]


def _is_matlab(format: Format, path: str) -> bool:
    stamp = format.stamp_of(path)
    return stamp.path == path and bytes(format.access.read(stamp, 0, 6)) == b"MATLAB"


def _groups_with(members: set[str], tree: Tree, prefix: str = "") -> Iterator[str]:
    for name, branch in tree.items():
        if members <= branch.keys():
            yield prefix + name
        yield from _groups_with(members, branch, f"{prefix}{name}/")


def _labels(group: str, tree: Tree) -> list[str]:
    columns = [f"{group}/{name}" for name in tree.get(group, ()) if not name.startswith("_")]
    return [f"For classes, set label to one of {some(columns, 12)}."] if columns else []


def _labels_of_cells(file: Group, tree: Tree) -> list[str]:
    obs = file.child("obs")
    if not isinstance(obs, Dataset) or not obs.dtype.names:
        return _labels("obs", tree)
    # Before AnnData 0.7, obs is records, and starts with the index.
    members = list(obs.dtype.names[1:])
    if not members:
        return []
    return [
        f'For classes, set label = {{ dataset = "obs", columns = "NAME" }} with one of '
        f"{some(members, 12)}."
    ]


def _frames(file: Group, tree: Tree) -> list[str]:
    found = [
        name
        for member in ("axis0", "axis0_level0", "table", "values")
        for name in _groups_with({member}, tree)
    ]
    found = [name for name in dict.fromkeys(found) if frames.is_frame(file[name])]
    # The categories of a table are series within its group.
    return [name for name in found if name.rpartition("/meta/")[0] not in found]


def _of_frame(name: str, group: Group) -> Choice:
    """The columns of numbers as one field, or if there are none, a field for each other column."""
    frame = frames.frame_of(name, group)
    if frames.is_series(group):
        return Choice(f"an entry of the series {name}", {name: Field(name)})

    numbers = []
    others = []
    for column_name in frame.order:
        column = frame.columns[column_name]
        dtype = frames.type_of(group[column.dataset])
        if dtype.names:
            dtype = dtype[str(column.place)]
        if column.categories is None and dtype.kind in "biuf":
            numbers.append(column_name)
        else:
            others.append(column_name)

    sample = f"a row of the frame {name}"
    if not numbers:
        readable = [
            column_name for column_name in others if not frame.columns[column_name].is_pickled
        ]
        return Choice(
            sample, {column_name: Field(name, columns=column_name) for column_name in readable}
        )
    choice = Choice(sample, {name: Field(name, columns=numbers)})
    if others:
        choice.notes.append(
            f"Left out, since they are no numbers: the columns {some(others, 12)}. "
            "Each can be a field or the label."
        )
    return choice


def bare_dimensions(format: Format, path: str, tree: Tree) -> set[str]:
    """Return the names in a netCDF file that stand for a dimension, and for no variable."""
    if format_of(format, path, tree) != "netCDF":
        return set()
    root = format.open(path)
    stored_names = list(outline.leaves(tree))
    stubs = {name for name in stored_names if getattr(root.child(name), "is_bare_dimension", False)}
    renamed = [name for name in stored_names if RENAMED_PREFIX in name]
    return stubs - {name.replace(RENAMED_PREFIX, "") for name in renamed}


def _is_netcdf_dimension(node: Any) -> bool:
    return isinstance(node, Dataset) and "_Netcdf4Dimid" in node.attrs


def _has_dimension_names(node: Any) -> bool:
    """Zarr has only the names. HDF5's dimension scales are also used by files of no convention."""
    if not isinstance(node, Dataset) or "DIMENSION_LIST" in node.attrs or "CLASS" in node.attrs:
        return False
    return any(node.dimension_names)


def _of_netcdf(file: Group, surveys: list[Survey]) -> list[Choice]:
    """Samples run along time. Without that, any dimension may be meant."""
    along = defaultdict[str, list[Field]](list)
    for survey in surveys:
        dataset = file[survey.name]
        is_coordinate = dataset.dimension_names == (posixpath.basename(survey.name),)
        if is_coordinate or survey.name.endswith(("_bnds", "_bounds")):
            continue
        # Unpacking gives the files one type by itself, and a cast to their stored type would
        # prevent it.
        options: dict[str, Any] = {}
        if len(survey.dtypes) > 1 and any(key in dataset.attrs for key in SCALING_ATTRIBUTES):
            options["unpack"] = True
        variable = survey._replace(name=survey.name.replace(RENAMED_PREFIX, ""))
        for axis, dimension in enumerate(dataset.dimension_names):
            if dimension is None:
                continue
            name = posixpath.join(posixpath.dirname(survey.name), dimension)
            for coordinate in dataset.coordinates(axis)[:1]:  # It may lie in a group above.
                name = coordinate.stored_name.lstrip("/")
            along[name].append(variable.as_field(axis, **options))
    times = [name for name in along if _is_time(name, file.child(name))]
    note = (
        "For several steps in a sample, give the fields a window. "
        "With concatenate = true, it crosses files. "
        'Windows overlap, so a split then needs split_by = "range" or "file".'
    )
    return [
        Choice(f"a step along {name}", named(along[name]), notes=[note]) for name in times or along
    ]


def _is_time(name: str, coordinate: Node | None) -> bool:
    if "time" in name.lower():
        return True
    if not isinstance(coordinate, Dataset):
        return False
    has_dates = coordinate.dtype.kind == "M" or " since " in str(
        names.attribute(coordinate, "units")
    )
    return has_dates or coordinate.can_grow


def _of_matlab(surveys: list[Survey]) -> list[Choice]:
    """Samples lie on the first or the last axis.

    The length that most variables share there is their number.
    """
    sharing = defaultdict[tuple[int, ...], dict[str, Field]](dict)
    largest = max(surveys, key=lambda survey: survey.nbytes, default=None)
    for survey in surveys:
        for axis in (0, -1):
            if max(survey.rows(axis)) > 1:
                sharing[survey.rows(axis)][survey.name] = survey.as_field(axis, sample_axis=axis)
    found = {rows: fields for rows, fields in sharing.items() if largest and largest.name in fields}
    most = max(map(len, found.values()), default=0)
    note = "MATLAB stores axes reversed: sample_axis = -1 is its first, and 0 its last."
    return [
        Choice(f"one of {sum(rows):,} along sample_axis", named(fields.values()), notes=[note])
        for rows, fields in found.items()
        if len(fields) == most
    ]
