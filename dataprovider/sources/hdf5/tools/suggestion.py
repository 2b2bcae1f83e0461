"""A first guess at what to read from some files: the fields that hold most of their bytes, and that go together."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataprovider.errors import ConfigError, DataProviderError, some
from dataprovider.files.maps import FileMaps
from dataprovider.sources.field import UNSET, Field
from dataprovider.sources.hdf5 import open_files
from dataprovider.sources.hdf5.open_files import OpenFiles
from dataprovider.sources.hdf5.scanning.fields import is_matlab
from dataprovider.sources.hdf5.scanning.parts import Wanted, scan_part
from dataprovider.sources.hdf5.tools import inspection
from dataprovider.sources.source import Part

_MANY_DATASETS = 16  # so many numbered datasets are taken to be one sample each


@dataclass
class Suggestion:
    fields: dict[str, Field]
    groups: str | None
    row_bytes: int


def suggest(paths: Sequence[str]) -> Suggestion:
    files = OpenFiles(FileMaps())
    names = [entry.name for entry in inspection.entries(files, paths[0]) if entry.read_path and entry.shape]
    groups, names = _numbered(files, paths[0], names) or (None, names)
    places = [
        (path, group)
        for path in paths
        for group in (open_files.match_groups(files, path, [groups]) if groups else [None])
    ]
    axis = -1 if is_matlab(paths[0]) else UNSET
    found = {name: each for name in names if (each := _fit(files, places, name, None if name == "." else axis))}
    bytes_by_rows = Counter[tuple[int, ...]]()
    for _, parts in found.values():
        bytes_by_rows[_rows(parts)] += sum(part.n_rows * (part.row_bytes or 1) for part in parts)
    if not bytes_by_rows:
        raise ConfigError(
            f"No dataset has rows that can be read from all of {some(paths)}. See `dataprovider inspect`."
        )
    best = bytes_by_rows.most_common(1)[0][0]
    chosen = {"x" if name == "." else name: each for name, each in found.items() if _rows(each[1]) == best}
    # Padding adds a field of lengths, and a stored one of that name would clash with it.
    taken = {
        f"{name}_length"
        for name, (_, parts) in chosen.items()
        if len({p.fields["x"].shape for p in parts}) > 1 or -1 in parts[0].fields["x"].shape
    }
    fields = {f"{name}_stored" if name in taken else name: field for name, (field, _) in chosen.items()}
    return Suggestion(fields, groups, max(1, sum(parts[0].row_bytes or 0 for _, parts in chosen.values())))


def _rows(parts: list[Part]) -> tuple[int, ...]:
    return tuple(part.n_rows for part in parts)


def _fit(
    files: OpenFiles, places: list[tuple[str, str | None]], name: str, axis: Any
) -> tuple[Field, list[Part]] | None:
    """A field that reads `name` in every file and group, and the parts that have rows."""
    try:
        parts = [scan_part(files, *place, Wanted(fields={"x": Field(name, sample_axis=axis)})) for place in places]
    except DataProviderError:
        return None
    infos = {part.fields["x"] for part in parts if part.n_rows}
    dtypes, shapes = {info.dtype for info in infos}, {info.shape for info in infos}
    cast = len(dtypes) > 1 and {dtype.kind for dtype in dtypes} != {"U"}
    if len({len(shape) for shape in shapes}) != 1 or (cast and not all(dtype.kind in "biufc" for dtype in dtypes)):
        return None
    dtype = np.result_type(*dtypes) if cast else None
    field = Field(name, sample_axis=axis, dtype=dtype, ragged="pad" if len(shapes) > 1 else None)
    return field, [part for part in parts if part.n_rows]


def _numbered(files: OpenFiles, path: str, names: list[str]) -> tuple[str, list[str]] | None:
    """A glob for the numbered groups or datasets that make up most of a file, and the names within each."""
    families: dict[str, dict[str, list[str]]] = {}
    for name in names:
        steps = name.split("/")
        if (at := next((index for index, step in enumerate(steps) if re.search(r"\d", step)), None)) is not None:
            stem = re.sub(r"([*?\[])", r"[\1]", "/".join([*steps[:at], re.split(r"\d", steps[at])[0]]))
            members = families.setdefault(stem + "*", {}).setdefault("/".join(steps[: at + 1]), [])
            members.append("/".join(steps[at + 1 :]) or ".")
    for pattern, groups in families.items():
        inner, *other_kinds = {tuple(members) for members in groups.values()}
        enough = len(groups) >= (_MANY_DATASETS if inner == (".",) else 2) and 2 * len(groups) * len(inner) > len(names)
        if enough and not other_kinds and set(open_files.match_groups(files, path, [pattern])) == groups.keys():
            return pattern, list(inner)
    return None
