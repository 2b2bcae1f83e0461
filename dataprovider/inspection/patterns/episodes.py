"""The layouts of reinforcement learning: transitions, and episodes that lie end to end."""

import re

from dataprovider.inspection.choices import Choice, named
from dataprovider.inspection.files import Files
from dataprovider.inspection.surveys import Lengths, Place, Survey

_OBSERVATION = re.compile("obs|state", re.I)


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
    return None
