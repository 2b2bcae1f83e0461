"""From gathered rows to a batch: padding, the added fields, and the user's `process_function`."""

import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.schema import BatchField
from dataprovider.config.options import Function, takes_rng
from dataprovider.errors import WorkerError, blame
from dataprovider.plan.permutation import derive
from dataprovider.plan.stream import Stream
from dataprovider.sources import items, values
from dataprovider.sources.source import TEXT

Shapes = list[tuple[str, np.dtype[Any], tuple[int, ...]]]


def fixed_shapes(catalog: Catalog, n_rows: int) -> Shapes:
    """The arrays that have one shape for every row: the sources' fields, and then the added ones."""
    extras: dict[str, tuple[Any, tuple[int, ...]]] = {
        "class_index": (np.int64, ()),
        "one_hot": (np.float32, (len(catalog.classes.by_index),)),
        "file_index": (np.int64, (2,)),
    }
    shapes = [(each.name, each.dtype, (n_rows, *each.shape)) for each in catalog.fields if each.fixed]
    return shapes + [(name, np.dtype(extras[name][0]), (n_rows, *extras[name][1])) for name in catalog.extras]


def fill_extras(catalog: Catalog, rows: Rows, out: Mapping[str, Array]) -> None:
    if "class_index" in catalog.extras or "one_hot" in catalog.extras:
        classes = catalog.class_index(rows)
        if "class_index" in catalog.extras:
            out["class_index"][...] = classes
        if "one_hot" in catalog.extras:
            out["one_hot"][...] = 0
            out["one_hot"][np.arange(len(rows)), classes] = 1
    if "file_index" in catalog.extras:
        out["file_index"][:, 0] = parts = catalog.part_of(rows)
        out["file_index"][:, 1] = rows - catalog.part_of.edges.take(parts)


def assemble(
    catalog: Catalog, arrays: Mapping[str, Array], lists: Mapping[str, list[Any]], own: slice
) -> dict[str, Any]:
    """One batch, from the rows `own` of what was gathered."""
    batch: dict[str, Any] = {}
    for field in catalog.fields:
        if field.fixed:
            batch[field.name] = arrays[field.name][own]
            continue
        rows = lists[field.name][own]
        if field.ragged == "list":
            batch[field.name] = rows
        elif field.ragged == "pad" and field.shape:
            batch[field.name], batch[f"{field.name}_length"] = _pad(field, rows)
        else:
            batch[field.name] = np.array(rows, field.dtype)
    batch |= {name: arrays[name][own] for name in catalog.extras}
    if catalog.longest_first and (ragged := next((each.name for each in catalog.fields if each.ragged), None)):
        order = np.argsort([-len(row) for row in lists[ragged][own]], kind="stable")
        return {
            name: [rows[at] for at in order] if isinstance(rows, list) else rows[order] for name, rows in batch.items()
        }
    return batch


def _pad(field: BatchField, rows: Sequence[Any]) -> tuple[Array, Array]:
    """The rows in one array, and their lengths: whole shapes, if they can differ beyond the first axis."""
    rows = [np.asarray(row) for row in rows]
    shapes = np.array([row.shape for row in rows], np.int64)
    dtype = np.result_type(*{row.dtype for row in rows}) if field.dtype == TEXT else field.dtype
    padded = np.zeros((len(rows), *shapes.max(axis=0)), dtype)
    if -1 in field.shape[1:]:
        for target, row in zip(padded, rows, strict=True):
            target[tuple(map(slice, row.shape))] = row
        return padded, shapes
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded, shapes[:, 0]


def batch_key(stream: Stream, epoch: int, batch: int) -> int:
    """The seed of everything random in one batch."""
    earlier = sum(steps for _, _, steps in stream.detour.history) if epoch == stream.detour.epoch else 0
    return derive(stream.seed, "batch", epoch, stream.rank, earlier + batch)


def seed_globals(key: int) -> None:
    """Make what a batch draws independent of the reader that gets it. Each generator gets a seed of its own."""
    random.seed(derive(key, "python"))
    np.random.seed(derive(key, "numpy") % (1 << 32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(derive(key, "torch"))


class Process:
    def __init__(self, function: Function) -> None:
        self._function, self._takes_rng = function, takes_rng(function)

    def __call__(self, batch: dict[str, Any], key: int, where: str) -> dict[str, Array]:
        try:
            result = self._function(batch, rng=np.random.default_rng(key)) if self._takes_rng else self._function(batch)
        except (Exception, SystemExit) as error:
            raise blame(f"process_function, on {where},", error) from None
        fields = items.members(
            (result,) if isinstance(result, np.ndarray) else tuple(result) if isinstance(result, list) else result
        )
        if fields is None:
            raise WorkerError(f"process_function must return a dict or a sequence of arrays, not {result!r:.100}.")
        return {name: _as_array(name, value) for name, value in fields.items()}


def _as_array(name: object, value: Any) -> Array:
    try:
        return values.as_array(value)
    except ValueError as error:
        raise WorkerError(
            f"process_function returned {name!r}, which makes no array: {error}. Pad or stack it."
        ) from None
