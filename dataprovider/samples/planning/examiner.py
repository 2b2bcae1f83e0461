"""`Examiner`: finds and describes the datasets of one part, each once."""

from collections.abc import Mapping

from dataprovider.errors import ConfigError, nearest
from dataprovider.files.stamps import Stamp
from dataprovider.formats.info import DatasetInfo, Description
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.samples.conventions import cf, placeholders
from dataprovider.samples.field import Field
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.outside.column import Column
from dataprovider.samples.outside.dataset import OutsideDataset
from dataprovider.samples.outside.given import OutsideValues
from dataprovider.samples.part import name_of_part
from dataprovider.samples.stand_ins import Default, LackingError
from dataprovider.sizes import format_size

_MAX_SUGGESTIONS = 2000
_ENOUGH_SUGGESTIONS = 200  # from here on, no further group is looked into
_GROUPS_LOOKED_INTO = 32  # below each group

Shares = Mapping[OutsideValues, Column | None]
"""What one part gets of each array and mapping."""


class Examiner:
    """The planner's way to the files, while it scans one part.

    Args:
        shares: What the part gets of the arrays and mappings that come from outside the files.
    """

    def __init__(self, context: ReadContext, shares: Shares | None = None) -> None:
        self.context = context
        self._shares = shares or {}
        self._results: dict[object, Column] = {}  # of the user's functions
        self.format = context.format
        self._roots: dict[str, Group] = {}
        self._descriptions: dict[tuple[str, str], Description] = {}
        self._misread_sources: dict[tuple[str, str], str | None] = {}

    def stamp_of(self, path: str) -> Stamp:
        return self.format.stamp_of(path)

    def root(self, path: str) -> Group:
        if path not in self._roots:
            self._roots[path] = self.format.open(path)
        return self._roots[path]

    def find(self, path: str, name: str) -> Node:
        """Return what a user calls `name`.

        A broken link is damage, and so raises no `LackingError`.
        """
        root = self.root(path)
        try:
            node = root.find(name)
        except ConfigError as error:
            raise LackingError(str(error)) from None
        if node is None:
            raise LackingError(
                f"{path} has no dataset {name!r}. {nearest(name, names_near(root, name))}"
            )
        return node

    def share_of(self, field: Field, path: str, group: str | None) -> Column | None:
        """Return what a part gets of a field's `values`. None if a mapping has no key for it."""
        given = field.values
        assert given
        if not given.function:
            # The rows of a joined array are its own, so every part has all of them.
            return self._shares.get(given, given.column)
        name = name_of_part(path, group)
        key = (given, name, field.sample_axis is None)
        if key not in self._results:
            node = self.find(path, group or "/").native
            self._results[key] = given.call(node, name, is_whole=field.sample_axis is None)
        return self._results[key]

    def outside_dataset(self, field: Field, path: str, group: str | None) -> OutsideDataset:
        """Return the part's share of a field's `values`, as if it were one of its datasets."""
        given = field.values
        assert given
        name = name_of_part(path, group)
        share = self.share_of(field, path, group)
        if share is None or (field.default is not None and _tells_nothing(share, field.default)):
            raise LackingError(f"{given} has no value for {name}.")
        if _names_columns(field) and share.entries.dtype.names is None:
            raise ConfigError(
                f"{given} has no named columns. Those of a table are chosen before it is given, "
                f"as in Field(values=table[{_as_written(field.columns)}])."
            )
        if field.default is not None:
            share = share.with_gaps_filled(field.default.array)
        return OutsideDataset(self.format, name, share, has_default=given.has_default)

    def describe(self, dataset: Dataset) -> Description:
        if isinstance(dataset, OutsideDataset):
            return dataset.describe()  # All of these have the same name.
        key = (dataset.path, dataset.name)
        if key not in self._descriptions:
            self._descriptions[key] = _describe(dataset)
        return self._descriptions[key]

    def misread_source(self, dataset: Dataset) -> str | None:
        """Return `cf.misread_source`, which opens every source of a virtual dataset."""
        key = (dataset.path, dataset.name)
        if key not in self._misread_sources:
            self._misread_sources[key] = cf.misread_source(dataset)
        return self._misread_sources[key]


def _tells_nothing(share: Column, default: Default) -> bool:
    """Return whether all is missing. Entries that are all None do not even tell their type."""
    if not share.is_missing.all():
        return False
    is_text_unknown = default.dtype.kind in "US" and not share.entries.dtype.hasobject
    return share.is_whole or is_text_unknown


def _names_columns(field: Field) -> bool:
    columns = field.columns if isinstance(field.columns, tuple) else (field.columns,)
    return isinstance(columns[0], str)


def _as_written(columns: object) -> str:
    return repr(list(columns) if isinstance(columns, tuple) else columns)


def _describe(dataset: Dataset) -> Description:
    description = dataset.describe()
    empty = placeholders.empty_array_of(dataset)
    if empty is None:
        return description
    info = DatasetInfo(dataset.path, dataset.name, empty.dtype, empty.shape, description.info.file)
    return Description(info, description.stamps)


def declared(dataset: DatasetInfo) -> str:
    """Return the start of a message about a dataset that is too large."""
    return f"{dataset.where} declares the shape {dataset.shape} ({format_size(dataset.nbytes)})"


def names_near(root: Group, name: str) -> list[str]:
    """Return some names in a file, first those in the deepest group on the way to `name`."""
    deepest = name.strip("/").rpartition("/")[0]
    while deepest and not isinstance(root.child(deepest), Group):
        deepest = deepest.rpartition("/")[0]

    waiting = [deepest]
    names: list[str] = []
    while waiting and len(names) < _MAX_SUGGESTIONS:
        prefix = waiting.pop(0)
        group = root.child(prefix or "/")
        if not isinstance(group, Group):
            continue
        inside = [f"{prefix}/{last}".lstrip("/") for last in group.first_names(_MAX_SUGGESTIONS)]
        names += inside
        if len(names) < _ENOUGH_SUGGESTIONS:
            waiting += inside[:_GROUPS_LOOKED_INTO]
    return names
