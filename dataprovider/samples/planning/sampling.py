"""Where samples can start, given how far each field reaches and how long its datasets are."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dataprovider.errors import ConfigError
from dataprovider.samples.field import Field
from dataprovider.samples.planning.fields import ScannedField, unequal_lengths
from dataprovider.samples.stored import Reach


class PartShape(NamedTuple):
    """What the fields of a part have in common."""

    lengths: tuple[int, ...] = ()  # the longest on each sample axis; empty for a field by itself
    on_grid: bool = False

    def repeats(self, scanned: ScannedField) -> bool:
        """Return whether a field is one value that stands beside every row of the others."""
        has_many_rows = self.on_grid or self.lengths not in ((), (1,))
        return has_many_rows and not scanned.axes

    def short(self, scanned: ScannedField) -> tuple[int, ...]:
        """Return how much shorter than the part a field is, on each of its sample axes."""
        pairs = zip(self.lengths, scanned.lengths, strict=False)
        return tuple(longest - length for longest, length in pairs) or (0,)

    def cuts_boxes(self, scanned: ScannedField) -> bool:
        """Return whether a field's samples are boxes of a grid."""
        has_datasets = bool(scanned.real.terms) or scanned.is_absent
        return self.on_grid and has_datasets and bool(scanned.axes) and not scanned.info.varies


def shape_of_part(name: str, fields: Sequence[ScannedField]) -> tuple[PartShape, list[range]]:
    """Return a part's lengths, and on each sample axis the positions at which samples can start."""
    with_rows = [scanned for scanned in fields if scanned.axes]
    if not with_rows:
        return PartShape((1,)), [range(1)]
    lengths = []
    starts = []
    for axis in range(max(len(scanned.axes) for scanned in with_rows)):
        with_axis = [scanned for scanned in with_rows if len(scanned.axes) > axis]
        field_lengths = [(scanned.field, scanned.lengths[axis]) for scanned in with_axis]
        distinct_lengths = {length for _, length in field_lengths}
        lengths.append(max(distinct_lengths))
        starts.append(starts_along(axis, field_lengths))
        if len(distinct_lengths) > 1:
            present = [scanned for scanned in with_axis if not scanned.is_absent]
            _check_all_rows_are_reached(name, present, axis, starts[-1])
    on_grid = any(scanned.field.on_grid for scanned in with_rows)
    return PartShape(tuple(lengths), on_grid), starts


def starts_along(axis: int, fields: Iterable[tuple[Field, int]]) -> range:
    """Return the starts at which only padded fields cross an edge.

    Each field comes with its length.
    """
    first = 0
    stops = []
    longest = 0
    for field, length in fields:
        longest = max(longest, length)
        reach = field.reaches[axis]
        if field.pad:
            stops.append(length)
        else:
            first = max(first, -reach.offset)
            stops.append(length - reach.last)
    stop = min(longest, *stops)
    if first >= stop:
        return range(0)
    return range(first, stop)


def _check_all_rows_are_reached(
    name: str, fields: Sequence[ScannedField], axis: int, starts: range
) -> None:
    """Raise unless windows and offsets account for the datasets' different lengths.

    Labels that are one row short, for instance, would leave a row of the other datasets over.
    """
    by_dataset: dict[object, list[ScannedField]] = {}
    for scanned in fields:
        by_dataset.setdefault((scanned.field.file, scanned.name), []).append(scanned)

    if starts:
        is_explained = all(_reach_every_row(users, axis, starts) for users in by_dataset.values())
    else:
        # A part that is too short for any sample has nothing to misalign, unless its lengths differ
        # by more than any field reaches.
        lengths = [scanned.lengths[axis] for scanned in fields]
        reaches = [scanned.field.reaches[axis] for scanned in fields]
        farthest = max(max(abs(reach.offset), abs(reach.last)) for reach in reaches)
        is_explained = max(lengths) - min(lengths) <= farthest
    if is_explained:
        return
    first = fields[0]
    other = next(scanned for scanned in fields if scanned.lengths[axis] != first.lengths[axis])
    raise unequal_lengths(
        name, (other.name, other.lengths[axis]), (first.name, first.lengths[axis]), axis
    )


def _reach_every_row(fields: Sequence[ScannedField], axis: int, starts: range) -> bool:
    """Return whether the fields of one dataset, together, reach its first row and its last."""
    reaches = [scanned.field.reaches[axis] for scanned in fields]
    first_row = starts.start + min(reach.offset for reach in reaches)
    stop = starts.stop + max(reach.last for reach in reaches)
    return first_row <= 0 and stop >= fields[-1].lengths[axis]


def strides_of(stride: int | tuple[int, ...], n_axes: int) -> tuple[int, ...]:
    """Return a source's `stride` as one number for each sample axis."""
    if not isinstance(stride, tuple):
        return (stride,) * n_axes
    if len(stride) != n_axes:
        raise ConfigError(
            f"stride={stride} needs one number for each of the fields' {n_axes} sample axes, "
            "or one for all."
        )
    return stride


def reach_of(fields: Iterable[Field]) -> tuple[int, int]:
    """Return the first and the last stored row that a sample has, counted from its start."""
    reaches = [field.reaches[0] for field in fields]
    if not reaches:  # If all fields are joined, a sample has only the row of their indices.
        reaches = [Reach()]
    return min(reach.offset for reach in reaches), max(reach.last for reach in reaches)
