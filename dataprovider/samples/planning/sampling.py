"""Where samples can start, given how far each field reaches and how long its datasets are."""

from collections.abc import Iterable, Sequence

from dataprovider.errors import ConfigError
from dataprovider.samples.field import Field
from dataprovider.samples.planning.fields import FoundField, unequal_lengths
from dataprovider.samples.planning.stored_arrays import Extent


def extent_of(name: str, fields: Sequence[FoundField]) -> tuple[Extent, list[range]]:
    """The lengths of a part, and on each sample axis the places at which samples can start."""
    with_rows = [each for each in fields if each.axes]
    if not with_rows:
        return Extent((1,)), [range(1)]
    rank = max(len(each.axes) for each in with_rows)
    lengths, starts = [], []
    for axis in range(rank):
        own = [each for each in with_rows if len(each.axes) > axis]
        lengths.append(max(each.lengths[axis] for each in own))
        starts.append(starts_along(axis, [(each.field, each.lengths[axis]) for each in own]))
        if any(each.lengths[axis] != lengths[-1] for each in own):
            _check_all_are_reached(name, [each for each in own if not each.is_absent], axis, starts[-1])
    return Extent(tuple(lengths), on_grid=any(each.field.on_grid for each in with_rows)), starts


def starts_along(axis: int, fields: Iterable[tuple[Field, int]]) -> range:
    """Those at which no field that is not padded crosses an edge. Each field comes with its length."""
    first, stops, longest = 0, [], 0
    for field, length in fields:
        reach, longest = field.reaches[axis], max(longest, length)
        first = first if field.pad else max(first, -reach.offset)
        stops.append(length if field.pad else length - reach.last)
    stop = min(longest, *stops)
    return range(first, stop) if first < stop else range(0)


def _check_all_are_reached(name: str, fields: Sequence[FoundField], axis: int, starts: range) -> None:
    """Then a difference in length is explained. Labels that are a row short would leave a row of the others over."""
    reached: dict[tuple[tuple[str, ...] | None, str], tuple[int, int]] = {}
    for found in fields:
        reach, key = found.field.reaches[axis], (found.field.file, found.name)
        low, high = reached.get(key, (1, -1))
        reached[key] = min(low, starts.start + reach.offset), max(high, starts.stop + reach.last)
    lengths = {(found.field.file, found.name): found.lengths[axis] for found in fields}
    # A part that is too short for any sample has nothing to misalign, if its lengths differ by no more than a reach.
    slack = max(
        abs(edge) for found in fields for edge in (found.field.reaches[axis].offset, found.field.reaches[axis].last)
    )
    if not starts and max(lengths.values()) - min(lengths.values()) <= slack:
        return
    if not starts or any(low > 0 or high < lengths[key] for key, (low, high) in reached.items()):
        first = fields[0]
        other = next(each for each in fields if each.lengths[axis] != first.lengths[axis])
        raise unequal_lengths(name, (other.name, other.lengths[axis]), (first.name, first.lengths[axis]), axis)


def strides_of(stride: int | tuple[int, ...], rank: int) -> tuple[int, ...]:
    if isinstance(stride, tuple) and len(stride) != rank:
        raise ConfigError(
            f"stride={stride} needs one number for each of the fields' {rank} sample axes, or one for all."
        )
    return stride if isinstance(stride, tuple) else (stride,) * rank


def reach_of(fields: Iterable[Field]) -> tuple[int, int]:
    """As in `Part`."""
    reaches = [field.reaches[0] for field in fields]
    return min(reach.offset for reach in reaches), max(reach.last for reach in reaches)
