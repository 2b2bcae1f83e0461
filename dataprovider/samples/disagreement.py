"""Find parts that disagree about what their numbers mean, before their rows are mixed."""

from collections.abc import Sequence

from dataprovider.errors import DataError, DataProviderError
from dataprovider.samples.meaning import Meaning
from dataprovider.samples.part import Part

_NAME_THEM = "Name the columns or categories that you want, so that they are looked up in each file"
_CURE = f"{_NAME_THEM}, or make the files agree."


def conflicts(parts: Sequence[Part]) -> list[DataProviderError]:
    """Return an error for each meaning that contradicts one in an earlier part."""
    first_part_with: dict[str, dict[Meaning, Part]] = {}  # by subject, such as "the field 'x'"
    for part in parts:
        if part.n_rows:
            for subject, meaning in part.meanings.items():
                first_part_with.setdefault(subject, {}).setdefault(meaning, part)

    errors: list[DataProviderError] = []
    for subject, parts_by_meaning in first_part_with.items():
        earlier = _EarlierMeanings(*next(iter(parts_by_meaning.items())))
        for meaning, part in parts_by_meaning.items():
            difference = earlier.difference_from(meaning)
            if difference:
                start = f"{part.name}: the {meaning.kind} of {subject} differ from those of"
                errors.append(DataError(f"{start} {difference}. {meaning.cure or _CURE}"))
            earlier.add(meaning, part)
    return errors


class _EarlierMeanings:
    """The first name of each number and the first number of each name, each with its part."""

    def __init__(self, first: Meaning, first_part: Part) -> None:
        self._first = first
        self._first_part = first_part
        self._name_of: dict[int, tuple[str, str]] = {}
        self._number_of: dict[str, tuple[int, str]] = {}

    def add(self, meaning: Meaning, part: Part) -> None:
        for number, name in meaning.names:
            self._name_of.setdefault(number, (name, part.name))
            self._number_of.setdefault(name, (number, part.name))

    def difference_from(self, meaning: Meaning) -> str | None:
        """Return the name of a part that disagrees with a meaning, and how it does."""
        for number, name in meaning.names:
            their_number, their_part = self._number_of.get(name, (number, ""))
            their_name, _ = self._name_of.get(number, ("", ""))
            # A name may have two numbers, if it had this one too.
            if their_number != number and their_name != name:
                return f"{their_part}: '{name}' is number {number} here, and {their_number} there"
        for number, name in meaning.names:
            their_name, their_part = self._name_of.get(number, (name, ""))
            if their_name != name:
                return f"{their_part}: '{name}' here is '{their_name}' there"
        if meaning.checksum != self._first.checksum:
            return f"{self._first_part.name}, beyond the first {len(meaning.names)}"
        return None
