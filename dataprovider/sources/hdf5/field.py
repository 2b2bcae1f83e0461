"""`Field`: a description of one field, which a reader carries out."""

import copy
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from dataprovider.errors import ConfigError
from dataprovider.files import paths
from dataprovider.sources.source import Ragged

UNSET: Any = "unset"  # MATLAB files must say which axis they mean, so the default must differ from 0


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """One field of an `H5Source`.

    Args:
        dataset: A dataset's name. A list of names is stacked on a new last axis.
        columns: Members of a compound type, stacked on a new last axis, or indices on a row's first axis. A single
            name or index adds no axis.
        dtype: A type to cast to.
        file: A parallel file to read from. Several pair up with the source's files in order.
        attribute: Deliver this attribute of the dataset or group, the same for all its rows.
        sample_axis: The axis that rows run along, 0 unless given. None makes the whole dataset one row.
        window: Deliver this many consecutive stored rows, on a new first axis.
        offset: Start this many stored rows on, or back.
        pad: `"edge"` or `"zero"` keeps samples that cross the edge of their file, and adds `<name>_mask`.
        ragged: `"pad"` pads rows to the batch's longest and adds `<name>_length`; `"list"` hands them to
            `process_function` as a list.
    """

    dataset: str | tuple[str, ...]
    columns: str | int | tuple[str, ...] | tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    file: tuple[str, ...] | None
    attribute: str | None
    sample_axis: int | None
    window: int | None
    offset: int
    pad: Literal["edge", "zero"] | None
    ragged: Ragged | None

    def __init__(
        self,
        dataset: str | Sequence[str],
        *,
        columns: str | int | Sequence[str] | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        file: paths.Paths | None = None,
        attribute: str | None = None,
        sample_axis: int | None = UNSET,
        window: int | None = None,
        offset: int = 0,
        pad: Literal["edge", "zero"] | None = None,
        ragged: Ragged | None = None,
    ) -> None:
        def require(holds: bool, rule: str) -> None:
            if not holds:
                raise ConfigError(f"Field({dataset!r}): {rule}.")

        names = _one_or_more(dataset, str)
        require(bool(names) and all(names), "dataset must be a name or a list of names")
        chosen = None if columns is None else _one_or_more(columns, str) or _one_or_more(columns, numbers.Integral)
        require(chosen != (), f"columns must be member names or indices, not {columns!r}")
        try:
            cast = None if dtype is None else np.dtype(dtype).newbyteorder("=")
        except (TypeError, ValueError, SyntaxError):
            cast = np.dtype(object)
        require(cast is None or not (cast.hasobject or cast.subdtype), f"dtype={dtype!r} is not a type to cast to")
        require(isinstance(attribute, str | None), f"attribute must be a name, not {attribute!r}")
        require(sample_axis in (None, UNSET) or _whole(sample_axis), f"sample_axis cannot be {sample_axis!r}")
        require(window is None or (_whole(window) and window > 0), f"window must be 1 or more, not {window!r}")
        require(_whole(offset), f"offset must be an integer, not {offset!r}")
        require(pad in (None, "edge", "zero"), f"pad must be 'edge' or 'zero', not {pad!r}")
        require(ragged in (None, "pad", "list"), f"ragged must be 'pad' or 'list', not {ragged!r}")
        moves = window is not None or offset != 0
        require(pad is None or moves, "pad needs a window or an offset; for rows that differ in length, use ragged")
        require(not moves or (attribute is None and sample_axis is not None), "a window or offset needs stored rows")
        require(attribute is None or isinstance(dataset, str), "an attribute belongs to one dataset or group")

        if chosen and not isinstance(chosen[0], str):
            chosen = tuple(int(index) for index in chosen)
        vars(self).update(
            dataset=dataset if isinstance(dataset, str) else names,
            columns=chosen[0] if chosen and isinstance(columns, str | numbers.Integral) else chosen,
            dtype=cast,
            file=None if file is None else paths.absolute(file, "file"),
            attribute=attribute,
            sample_axis=sample_axis if sample_axis in (None, UNSET) else int(sample_axis or 0),
            window=window and int(window),
            offset=int(offset),
            pad=pad,
            ragged=ragged,
        )

    def _with(self, **changes: Any) -> "Field":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    @property
    def datasets(self) -> tuple[str, ...]:
        return (self.dataset,) if isinstance(self.dataset, str) else self.dataset

    def __repr__(self) -> str:
        defaults = {"sample_axis": UNSET, "offset": 0}
        values = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        given = [f"{name}={value!r}" for name, value in values.items() if repr(value) != repr(defaults.get(name))]
        return f"Field({', '.join([repr(self.dataset), *given])})"


def _whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _one_or_more(value: Any, kind: type) -> tuple[Any, ...]:
    """`value` as a tuple of `kind`, or an empty one if it is something else."""
    items = tuple(value) if isinstance(value, list | tuple | range | np.ndarray) else (value,)
    return items if all(isinstance(item, kind) and not isinstance(item, bool) for item in items) else ()
