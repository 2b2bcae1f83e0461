"""Flat arrays that a shorter dataset of lengths or boundaries cuts into samples.

The numbers alone prove little: the counts of the classes add up to the rows too.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from dataprovider.array_types import Array
from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice, named
from dataprovider.inspection.files import Files
from dataprovider.inspection.surveys import Lengths, Place, Survey, values_at

Way = Literal["row_splits", "row_lengths", "stops", "starts"]

_MOST_BOUNDARIES = 1 << 26  # A longer dataset is not read to see whether it holds boundaries.
_FEW = 8
_LENGTH = frozenset({"len", "lens", "length", "lengths", "seqlen", "natoms"})
_COUNT = frozenset({"n", "num", "number", "count", "counts", "size", "sizes"})
_SAMPLES = frozenset({"samples", "examples", "rows", "events", "images", "files", "per", "split"})
_SAMPLE_NUMBER = frozenset({"id", "ids", "idx", "index", "batch", "episode", "event", "graph"})
_BOUNDARY = frozenset(
    {"offset", "offsets", "ptr", "indptr", "splits", "boundaries", "index", "idx", "cumsum"}
    | {"start", "starts", "end", "ends", "stop", "stops"}
)


class Cut(NamedTuple):
    """A dataset whose numbers cut some flat arrays exactly."""

    survey: Survey
    way: Way

    @property
    def n_pieces(self) -> Lengths:
        return tuple(rows - (self.way == "row_splits") for rows in self.survey.rows())


def choices_of(
    files: Files,
    places: list[Place],
    by_length: dict[Lengths, list[Survey]],
    best: Lengths,
    plain: Choice,
) -> list[Choice]:
    """Return the choices if the datasets of the length `best` may be flat arrays, or else none.

    Args:
        plain: The choice in which each of their rows is a sample.
    """
    cuts = [
        cut
        for cut in _cuts_of(files, places, by_length, best)
        if not _counts_classes(files, places[0], cut, by_length[best])
    ]
    usable = [cut for cut in cuts if cut.way in ("row_splits", "row_lengths")]
    for cut in usable:
        # What it counts may be each row's sample, as in `event_id`, or a class of any name.
        counted = _counted_by(files, places[0], cut, by_length[best])
        may_be_classes = any(not words.has_any(name, _SAMPLE_NUMBER) for name in counted)
        is_named_so = words.has_any(cut.survey.name, _LENGTH)
        if is_named_so or (not may_be_classes and _is_beyond_doubt(cut, by_length, best)):
            return [_pieces(files, places, by_length, best, cut)]
    if usable:
        return [_pieces(files, places, by_length, best, usable[0]), plain]
    for cut in cuts:
        if words.has_any(cut.survey.name, _BOUNDARY):
            doubt = (
                f"{cut.survey.name} seems to hold the {cut.way} of pieces of these rows. If those "
                'are the samples, give the fields row_splits = "module:name", a function of the '
                "file that returns all N + 1 boundaries."
            )
            return [replace(plain, doubt=doubt)]
    return []


def _cuts_of(
    files: Files, places: list[Place], by_length: dict[Lengths, list[Survey]], totals: Lengths
) -> Iterator[Cut]:
    """Yield each dataset that cuts flat arrays of the length `totals`, in one way everywhere."""
    looked_at = outline.spread(list(zip(places, totals, strict=True)), outline.MANY)
    for rows, surveys in by_length.items():
        if not 1 < sum(rows) < min(sum(totals), _MOST_BOUNDARIES) or max(rows) == 1:
            continue
        for survey in surveys:
            if survey.rank > 1 or not survey.has_kind("iu"):
                continue
            ways = {
                way_to_cut(values_at(files, place, survey.name), total)
                for place, total in looked_at
            }
            if ways <= {"row_splits", "stops"} and _has_an_entry_for_each_piece(survey, by_length):
                yield Cut(survey, "stops")
            elif len(ways) == 1 and (way := ways.pop()):
                yield Cut(survey, way)


def _has_an_entry_for_each_piece(survey: Survey, by_length: dict[Lengths, list[Survey]]) -> bool:
    """Return whether the datasets beside some boundaries are as long as those, and not one shorter.

    A first 0 is then the stop of an empty piece.
    """
    as_long = [other for other in by_length[survey.rows()] if other is not survey]
    has_values = any(not words.has_any(other.name, _BOUNDARY) for other in as_long)
    return has_values and tuple(rows - 1 for rows in survey.rows()) not in by_length


def way_to_cut(numbers: Array, total: int) -> Way | None:
    """Return how some numbers can cut `total` rows into pieces, or None if they cannot."""
    numbers = numbers.astype(np.int64)
    if not len(numbers) or numbers.min() < 0:
        return None
    ascends = bool((np.diff(numbers) >= 0).all())
    if ascends and numbers[0] == 0 and numbers[-1] == total:
        return "row_splits"
    if numbers.sum() == total:
        return "row_lengths"
    if ascends and numbers[-1] == total:
        return "stops"
    # The numbers 0, 1, 2 and so on only name the rows of their own dataset.
    if ascends and numbers[0] == 0 and max(len(numbers), total // 2 - 1) < numbers[-1] < total:
        return "starts"
    return None


def _counts_classes(files: Files, place: Place, cut: Cut, flat: list[Survey]) -> bool:
    """Return whether the pieces would be the classes, and not samples."""
    if words.has_any(cut.survey.name, _LENGTH):
        return False
    if words.has_any(cut.survey.name, words.ABOUT_CLASSES):
        return True
    return any(map(words.says_target, _counted_by(files, place, cut, flat)))


def _counted_by(files: Files, place: Place, cut: Cut, flat: list[Survey]) -> list[str]:
    """Return the flat datasets that have each of their values as often as a piece has rows."""
    sizes = values_at(files, place, cut.survey.name).astype(np.int64)
    if cut.way == "row_splits":
        sizes = np.diff(sizes)
    names = []
    for survey in flat:
        is_discrete = survey.has_kind("biuSUT") or words.says_target(survey.name)
        is_small = sum(survey.rows()) < _MOST_BOUNDARIES
        if is_discrete and is_small and survey.rank == 1 and not survey.has_kind("OV"):
            _, counts = np.unique(values_at(files, place, survey.name), return_counts=True)
            if np.array_equal(np.sort(counts), np.sort(sizes[sizes > 0])):
                names.append(survey.name)
    return names


def _is_beyond_doubt(cut: Cut, by_length: dict[Lengths, list[Survey]], best: Lengths) -> bool:
    """Return whether more than its numbers says that a dataset cuts samples."""
    name_words = set(words.last_words_of(cut.survey.name))
    beside = [survey for survey in by_length.get(cut.n_pieces, []) if survey is not cut.survey]
    if any(words.has_any(survey.name, frozenset({"names", "classes"})) for survey in beside):
        if sum(cut.n_pieces) < outline.MANY:
            return False
    if cut.way == "row_splits":
        return bool(beside or name_words & _BOUNDARY - {"splits"} or sum(cut.n_pieces) > _FEW)
    if name_words & _SAMPLES:
        return False
    if name_words & {"n", "num"} and name_words - _COUNT:  # It says what it counts: `n_atoms`.
        return True
    has_flat_target = any(words.says_target(survey.name) for survey in by_length[best])
    return bool(name_words & _COUNT and beside and not has_flat_target)


def _pieces(
    files: Files,
    places: list[Place],
    by_length: dict[Lengths, list[Survey]],
    best: Lengths,
    cut: Cut,
) -> Choice:
    """Return the choice of the pieces, with all else that has a value or a piece for each."""
    cuts = {best: cut}
    # A graph has its edges in flat arrays of another length than its nodes.
    for rows in by_length:
        if rows not in (best, cut.n_pieces, cut.survey.rows()):
            for other in _cuts_of(files, places, by_length, rows):
                if other.n_pieces == cut.n_pieces and other.way in ("row_splits", "row_lengths"):
                    cuts.setdefault(rows, other)

    fields = []
    for rows, (cutter, way) in cuts.items():
        fields += [survey.as_field()._with(**{way: cutter.name}) for survey in by_length[rows]]
    cutters = {cutter.name for cutter, _ in cuts.values()}
    for survey in by_length.get(cut.n_pieces, []):
        if survey.name not in cutters:
            fields.append(survey.as_field())
    return Choice(f"a piece of the flat arrays, as {cut.survey.name} cuts them", named(fields))
