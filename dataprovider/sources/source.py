"""The source interface. It is provisional: a later release may add to it."""

import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from dataprovider.array_types import Array, Mask, Rows
from dataprovider.comm.messages import Seat
from dataprovider.errors import ConfigError, DataError, nearest, shown
from dataprovider.files.access import FileAccess
from dataprovider.files.held import HeldArray
from dataprovider.files.remote.options import StorageOptions
from dataprovider.files.resources import Resources
from dataprovider.files.urls import is_url
from dataprovider.fingerprint import fingerprint_of
from dataprovider.samples import masks
from dataprovider.samples.casts import as_declared
from dataprovider.samples.class_names import tidied
from dataprovider.samples.field import Field
from dataprovider.samples.label_arrays import categories_of, label_array
from dataprovider.samples.labels import ClassName, Labels, read_labels
from dataprovider.samples.part import Part
from dataprovider.samples.split import Split, checked_split
from dataprovider.samples.split_keys import SplitKeys, read_keys
from dataprovider.samples.values import MASKED, has_masked_values
from dataprovider.sizes import MIB
from dataprovider.text import printable

_NOT_OF_THE_RECIPE = {"_resources", "_own_access", "_decoded", "storage_options"}
_NOT_OF_THE_RECIPE |= {"_given_arrays", "_users_memmaps"}  # `ArraySource.recipe` covers these.
_NOT_OF_THE_RECIPE |= {"class_name", "split", "split_by", "_split_by_was_given"}
_LABEL_SLAB_BYTES = 4 * MIB  # of samples that are in memory together while their labels are read
_OBJECT_BYTES = 256  # what Python adds to a sample


class Source(ABC):
    """Rows in one or more parts. A subclass needs `scan` and `read`; the other methods are optional.

    A source is pickled, and each worker gets a copy of its own. Open files on first use, and not in `__init__`.
    """

    seeded: ClassVar[bool] = False
    """Whether `read` may draw on the global random generators. It is then called batch by batch, with them seeded."""
    cacheable: ClassVar[bool] = False
    """Whether rows of many small parts may be kept in the block cache, although no field asks for that."""
    scan_cached: ClassVar[bool] = False
    """Whether scans may be kept in the user's cache folder, under `recipe`. Each `Part.key` must then be bytes."""

    longest_first = False
    """Whether each batch is sorted by the length of its first padded field."""

    class_name: ClassName | None = None
    label: Any = None
    split: Split | None = None
    split_by: Any = "row"
    _split_by_was_given = False
    storage_options = StorageOptions()
    _own_access: FileAccess | None = None

    def __init__(
        self,
        *,
        class_name: ClassName | None = None,
        label: Any = None,
        split: Sequence[Any] | None = None,
        split_by: Any = None,
    ) -> None:
        if isinstance(class_name, numbers.Integral):
            class_name = int(class_name)
        if isinstance(class_name, str):
            class_name = tidied(str(class_name))
        if not isinstance(class_name, str | int | None):
            raise ConfigError(f"class_name must be a string or an integer, not {shown(class_name)}.")
        if class_name is not None and label is not None:
            raise ConfigError("A source takes class_name (one class for all rows) or label (each row's), not both.")
        if split_by is None:
            split_by = "row"
        else:
            self._split_by_was_given = True
        if not (isinstance(split_by, Field) or (isinstance(split_by, str) and split_by in ("row", "file", "range"))):
            raise ConfigError(f"split_by must be 'row', 'file', 'range' or a Field, not {shown(split_by)}.")
        self.class_name, self.label, self.split_by = class_name, label, split_by
        self.split = None if split is None else checked_split(split)

    def _arguments(self) -> dict[str, Any]:
        """Those of its own that `repr` shows."""
        return {}

    def __repr__(self) -> str:
        common = {"class_name": self.class_name, "label": self.label, "split": self.split}
        given = self._arguments() | common | {"split_by": self._split_by_was_given and self.split_by}
        words = [f"{name}={shown(value)}" for name, value in given.items() if value is not None and value is not False]
        return printable(f"{type(self).__name__}({', '.join(words)})")

    @cached_property
    def _resources(self) -> Resources:
        """What this process keeps open. A provider gives all of its sources the same, through `use`."""
        resources = Resources()
        self.use(resources)
        return resources

    def use(self, resources: Resources) -> None:
        vars(self).update(_resources=resources, _own_access=None)
        for array in self._held_arrays():
            resources.maps.hold(array)

    def _held_arrays(self) -> Iterable[HeldArray]:
        """Return the arrays in memory whose stamps its parts may have. `frozen` must copy them."""
        return ()

    def _given_paths(self) -> Iterable[str]:
        return ()

    @property
    def _has_files(self) -> bool:
        """Whether its parts are named by the paths of files."""
        return any(self._given_paths())

    @property
    def _has_urls(self) -> bool:
        return any(map(is_url, self._given_paths()))

    @property
    def _access(self) -> FileAccess:
        if self._own_access is None:
            self._own_access = self._resources.access(self.storage_options, self._given_paths())
        return self._own_access

    def frozen(self) -> Self:
        """This source, safe from what its user does to its data later. Workers need no such thing: they get copies."""
        return self

    def locate(self) -> Sequence[Any]:
        """The things to scan, such as paths. They are scanned in parallel."""
        return [None]

    def divide(self, item: Any) -> Sequence[Any]:
        """Pieces of one located item, if it is worth scanning in parallel itself."""
        return [item]

    @abstractmethod
    def scan(self, item: Any) -> Sequence[Part]:
        """Describe one piece. Raise `DataError` or `ConfigError` for anything that would fail later."""

    def join(self, parts: list[Part]) -> list[Part]:
        """The source's parts, given those of all its pieces in order."""
        return parts

    @abstractmethod
    def read(self, part: Part, rows: Rows, fields: Sequence[str]) -> Mapping[str, Any]:
        """For each field, an array or a list with an entry for each of `rows`, which come in any order."""

    def read_into(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        """Fill C-contiguous arrays, for fields of one shape. A block comes as a `range`. Override to save a copy."""
        values = self._read_as_declared(part, np.asarray(rows), list(out))
        for name, target in out.items():
            target[...] = as_rows(values[name], target.shape, part, name)

    def _fill(self, part: Part, rows: Rows | range, out: Mapping[str, Array]) -> None:
        """Call `read_into`, unless that is inherited and would go round a subclass's own `read`."""
        for owner in (self, *type(self).__mro__):
            if "read_into" in vars(owner):
                self.read_into(part, rows, out)
                return
            if "read" in vars(owner):
                Source.read_into(self, part, rows, out)
                return

    def _read_as_declared(self, part: Part, rows: Rows, fields: Sequence[str]) -> Mapping[str, Any]:
        """Call `read`. If that is a user's, refuse any value that the field's type would change."""
        values = self.read(part, rows, fields)
        if is_ours(next(kind for kind in type(self).__mro__ if "read" in vars(kind))):
            return values
        return {name: _as_declared(values[name], part, name) for name in fields}

    def prefetch(self, part: Part, rows: range, fields: Sequence[str]) -> None:  # noqa: B027
        """A hint that these rows will be read soon. It is called from a background thread."""

    def labels(self, part: Part) -> Labels | None:
        """Each row's class. By default `label` names a field."""
        if not isinstance(self.label, str):
            try:
                values = label_array(self.label)
            except ValueError as error:
                raise DataError(f"{part.name}: the label makes no array: {error}.") from None
            if values.shape[:1] != (part.n_rows,):
                raise ConfigError(f"{part.name} has {part.n_rows:,} rows, but its label has the shape {values.shape}.")
            labels = read_labels(lambda rows: values[rows.start : rows.stop], part.n_rows, f"{part.name}: label")
            return labels.with_categories(categories_of(self.label))
        if self.label not in part.fields:
            raise ConfigError(f"{part.name} has no field {self.label!r} for label. {nearest(self.label, part.fields)}")
        where = f"{part.name}: {self.label!r}"
        if -1 in part.fields[self.label].shape:
            raise DataError(f"{where}: rows that differ in size cannot be labels. Give text as str, not as bytes.")
        return read_labels(self._field_reader(part, self.label, self._read_label), part.n_rows, where)

    def _read_label(self, part: Part, rows: Rows, fields: Sequence[str]) -> Mapping[str, Any]:
        """Like `read`, for the field that is the label. Missing labels are masked."""
        return self.read(part, rows, fields)

    def split_keys(self, part: Part) -> SplitKeys:
        """Each row's value of the field that `split_by` names."""
        name, columns = self.split_by.dataset, self.split_by.columns
        if name not in part.fields:
            raise ConfigError(f"{part.name} has no field {name!r} for split_by. {nearest(name, part.fields)}")
        read = self._field_reader(part, name, self.read)
        picked = (lambda rows: read(rows)[columns]) if isinstance(columns, str) else lambda rows: read(rows)[:, columns]
        return read_keys(read if columns is None else picked, part.n_rows, f"{part.name}: {name!r}")

    def _field_reader(
        self, part: Part, name: str, read_rows: Callable[[Part, Rows, list[str]], Mapping[str, Any]]
    ) -> Callable[[range], Array]:
        """Reading one field may load whole samples, so each read takes only as many as the last shows to be safe."""
        step = 1

        def read(rows: range) -> Array:
            nonlocal step
            pieces = []
            while rows:
                own, rows = rows[:step], rows[step:]
                found = read_rows(part, np.arange(own.start, own.stop), [name])
                pieces.append(np.array(found[name], subok=True))
                sample_bytes = sum(map(_size_in_memory, found.values())) // len(own) + _OBJECT_BYTES
                step = max(1, min(2 * step, _LABEL_SLAB_BYTES // sample_bytes))
            if has_masked_values(pieces):
                masked: Array = np.ma.concatenate(pieces)  # type: ignore[no-untyped-call]
                return masked
            return np.concatenate(pieces)

        return read

    def filter_mask(self, part: Part, function: Callable[..., Any]) -> Mask:
        """The rows of one part that a `filter_function` keeps."""
        return masks.of_rows(self.filter(part, function), part.name, part.n_rows)

    def filter(self, part: Part, function: Callable[..., Any]) -> Any:
        """Call a `filter_function` for one part."""
        raise ConfigError(f"filter_function does not apply to a {type(self).__name__}.")

    def nothing_found(self) -> ConfigError:
        """The error for a scan that gave no part."""
        return ConfigError(f"{self.recipe()} has no parts.")

    def _what_is_read(self) -> str | None:
        """Text that is equal for two sources if they make the same samples of one file. None if that is unknown."""
        return None

    def recipe(self) -> str:
        """Text that is equal for two sources only if they have the same parts, class and split aside."""
        return type(self).__qualname__

    def full_recipe(self) -> str:
        """`recipe`, and for a user's subclass that has none of its own, its code and its attributes too."""
        scope = self.storage_options.scope_of_all(self._given_paths())
        place = scope and f" at {scope}"
        author = next(kind for kind in type(self).__mro__ if "recipe" in vars(kind))
        if is_ours(type(self)) or not is_ours(author):
            return self.recipe() + place
        own = {name: value for name, value in sorted(vars(self).items()) if name not in _NOT_OF_THE_RECIPE}
        return f"{self.recipe()}{place}, {fingerprint_of((type(self), own))}"


class LiveSource(Source):
    """A source whose rows change between epochs. It is one part, and `scan` takes a snapshot's number."""

    @abstractmethod
    def snapshot(self, wanted: int | None, keep: Sequence[int], seat: Seat | None = None) -> int | None:
        """Hold the rows as they are now, or else those of `wanted`, and return their number. None if they are gone.

        They and those in `keep` must stay readable while the provider runs, until the next call. With a `seat`, all
        ranks of its job must get the same rows for its epoch.
        """

    @abstractmethod
    def release(self) -> None:
        """Hold no rows any longer. A provider whose process ends need not call this."""

    def locate(self) -> Sequence[Any]:
        return [self.snapshot(None, ())]


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("dataprovider.")


def _as_declared(rows: Any, part: Part, name: str) -> Any:
    """Return the rows of one field in the type that `scan` has declared for it."""
    info = part.fields[name]
    refuse_masked(rows, part, name)
    try:
        return as_declared(rows, info.dtype, info.shape)
    except ValueError as error:
        raise DataError(
            f"{part.name}: {name!r} is unlike its FieldInfo: {error}. Declare what `read` gives, or convert it there."
        ) from None


def as_rows(values: Any, shape: tuple[int, ...], part: Part, name: str) -> Array:
    """`values` as an array of exactly `shape`. Broadcasting would hide a source's mistake."""
    refuse_masked(values, part, name)
    try:
        array: Array = np.asarray(values)
    except ValueError:
        raise DataError(f"{part.name}: the rows of {name!r} differ in shape, and should all be {shape[1:]}.") from None
    if array.shape != shape:
        raise DataError(f"{part.name}: {name!r} gave the shape {array.shape} for {shape[0]:,} rows of {shape[1:]}.")
    return array


def refuse_masked(values: Any, part: Part, name: str) -> None:
    if has_masked_values(values):
        raise DataError(f"{part.name}: {name!r} cannot be delivered: {MASKED}.")


def _size_in_memory(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size_in_memory, value))
    return getattr(value, "nbytes", None) or sys.getsizeof(value)
