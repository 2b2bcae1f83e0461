"""Chooses the items that show a dataset's fields, where `max_bad_rows` lets some items be bad.

If a bad item gave the fields, it would be delivered, and the good ones would be left out for being
unlike it. So a few items vote on the members and their shapes.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dataprovider.samples.part import TEXT
from dataprovider.sources import items

_MIN_VOTERS = 5
_SPARE_ITEMS = 32  # The first so many stand in for those that fail.

Outline = dict[str, object]
"""For each member of an item, what all items must agree on. None goes with anything."""


def spread(count: int, n_items: int) -> list[int]:
    """Return up to `count` numbers of items, evenly spaced from the first."""
    count = min(count, n_items)
    return [index * n_items // count for index in range(count)]


def usual_items(sample: list[int], n_items: int, outline_at: Callable[[int], Outline]) -> list[int]:
    """Return `sample` with usual items in place of bad ones, or as it is if all items fail."""
    spare_items = range(min(n_items, _SPARE_ITEMS))
    outlines: dict[int, Outline] = {}
    for number in dict.fromkeys([*sample, *spread(_MIN_VOTERS, n_items), *spare_items]):
        if len(outlines) == max(len(sample), _MIN_VOTERS):
            break
        with suppress(Exception):  # The batch that has this item will meet its error again.
            outlines[number] = outline_at(number)
    if not outlines:
        return sample

    names = _commonest([frozenset(outline) for outline in outlines.values()])
    usual = [number for number, outline in outlines.items() if outline.keys() == names]
    for name in sorted(names):
        votes = [outlines[number][name] for number in usual]
        winner = _commonest([vote for vote in votes if vote is not None] or [None])
        usual = [number for number in usual if outlines[number][name] in (winner, None)]
    return usual[: len(sample)]


def outline_of(item: Any, *, label: object, is_ragged: bool) -> Outline:
    """Return an item's outline, or raise if one of its members makes no array."""
    outline: Outline = {}
    for name, column in items.columns([item]).items():
        if isinstance(label, str) and name == label:  # A label may be missing.
            outline[name] = None
            continue
        info = items.field_info(items.stack(column))
        if info is None:  # An empty list could be of any type.
            outline[name] = None if is_ragged else "empty"
        elif is_ragged:
            outline[name] = (info.dtype == TEXT, len(info.shape))
        else:
            outline[name] = (info.dtype == TEXT, info.shape)
    return outline


def _commonest(votes: list[Any]) -> Any:
    """Return the vote that most have cast. The earliest one wins a tie."""
    return Counter(votes).most_common(1)[0][0]
