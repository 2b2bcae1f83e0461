"""The layouts of reinforcement learning: transitions, and episodes that lie end to end."""

import re
from dataclasses import replace

import numpy as np

from dataprovider.errors import some
from dataprovider.inspection import words
from dataprovider.inspection.choices import Choice, named
from dataprovider.inspection.files import Files
from dataprovider.inspection.surveys import Lengths, Place, Survey, values_at

_OBSERVATION = re.compile("obs|state", re.I)
_ENDS = frozenset({"end", "ends"})
_MARKS = re.compile(
    r"(is_)?(terminal|termination|terminated|timeout|truncation|truncated|done)s?"
    r"|is_last|episode_ends?"
)


def transitions(by_length: dict[Lengths, list[Survey]], best: Lengths) -> Choice | None:
    """Return the choice for episodes with one observation more than they have actions."""
    one_more = tuple(rows + 1 for rows in best)
    one_less = tuple(rows - 1 for rows in best)
    for longer, shorter in ((best, one_less), (one_more, best)):
        observations = by_length.get(longer, [])
        steps = by_length.get(shorter, [])
        if not (observations and steps):
            continue
        if not all(_OBSERVATION.search(survey.name) for survey in observations):
            continue
        fields = named(survey.as_field() for survey in [*observations, *steps])
        for survey in observations:
            fields[f"next_{survey.name}"] = survey.as_field(offset=1)
        note = 'Transitions share observations, so a split needs split_by = "file" or "range".'
        return Choice("a transition: one step, and the observation after it", fields, notes=[note])
    return None


def segmented(
    files: Files,
    places: list[Place],
    by_length: dict[Lengths, list[Survey]],
    best: Lengths,
    plain: Choice,
) -> Choice | None:
    """Return the choice of steps if the datasets of the length `best` hold several episodes.

    Args:
        plain: The same choice, without a word on episodes.
    """
    if places[0].group is not None:  # Then each group is an episode already.
        return None
    for surveys in by_length.values():
        for survey in surveys:
            if _holds_ends(files, places, survey, best):
                return _with_segments(plain, survey.name)

    marks = [survey for survey in by_length[best] if _is_named_as_marks(survey)]
    if not marks:
        return None
    complete = {survey.name for survey in marks}  # those that mark every end so far
    has_several_episodes = False
    for place in places:
        values = {survey.name: values_at(files, place, survey.name).ravel() for survey in marks}
        is_last = np.logical_or.reduce(list(values.values()))
        are_flags = all(np.isin(flags, (0, 1)).all() for flags in values.values())
        # Some data sets mark every step at the goal, and then the marks end no episodes.
        if not are_flags or (is_last[1:] & is_last[:-1]).any():
            return None
        # The last row ends an episode whether it is marked or not.
        complete &= {name for name in values if np.array_equal(values[name][:-1], is_last[:-1])}
        has_several_episodes |= bool(is_last[:-1].any())
    if not has_several_episodes:
        return None
    if complete:
        return _with_segments(plain, min(complete))
    note = (
        f"An episode ends where any of {some([survey.name for survey in marks])} is true. Before "
        'you add a window, set segments = "module:name", a function of the file that joins them.'
    )
    return replace(plain, notes=[note])


def _holds_ends(files: Files, places: list[Place], survey: Survey, totals: Lengths) -> bool:
    """Return whether a dataset is like `meta/episode_ends`: the row after each episode."""
    is_named_so = words.has_any(survey.name, words.EPISODE) and words.has_any(survey.name, _ENDS)
    if not is_named_so or survey.rank != 1 or not survey.has_kind("iu"):
        return False
    for place, total in zip(places, totals, strict=True):
        ends = values_at(files, place, survey.name).astype(np.int64)
        if not len(ends) or ends[-1] != total or (np.diff(ends, prepend=0) < 0).any():
            return False
    return True


def _is_named_as_marks(survey: Survey) -> bool:
    has_one_for_each_row = survey.row_shapes() <= {(), (1,)} and survey.has_kind("biuf")
    name = "_".join(words.last_words_of(survey.name))
    return has_one_for_each_row and bool(_MARKS.fullmatch(name))


def _with_segments(plain: Choice, name: str) -> Choice:
    note = f"Episodes end where {name} says. No window crosses from one to the next."
    return replace(plain, segments=name, notes=[note])
