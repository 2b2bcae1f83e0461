"""Parts that disagree about what their numbers mean. Their rows would be mixed as if they agreed."""

from collections.abc import Iterator, Sequence

from dataprovider.errors import DataError, DataProviderError
from dataprovider.samples.meaning import Meaning
from dataprovider.samples.part import Part

_CURE = (
    "Name the columns or categories that you want, so that they are looked up in each file, or make the files agree."
)


def conflicts(parts: Sequence[Part]) -> list[DataProviderError]:
    return [DataError(f"{text}. {meaning.cure or _CURE}") for text, meaning in _differences(parts)]


def _differences(parts: Sequence[Part]) -> Iterator[tuple[str, Meaning]]:
    """How each kind of part differs from those before it."""
    kinds: dict[str, dict[Meaning, Part]] = {}
    for part in parts:
        for subject, meaning in part.meanings.items() if part.n_rows else ():
            kinds.setdefault(subject, {}).setdefault(meaning, part)
    for subject, own in kinds.items():
        name_of: dict[int, tuple[str, str]] = {}  # with the part that said so
        number_of: dict[str, tuple[int, str]] = {}
        (first, first_part), *_ = own.items()
        for meaning, part in own.items():
            start = f"{part.name}: the {meaning.kind} of {subject} differ from those of"
            moved = [(n, name) for n, name in meaning.names if number_of.get(name, (n,))[0] != n]
            renamed = [(n, name) for n, name in meaning.names if name_of.get(n, (name,))[0] != name]
            if moved := [(n, name) for n, name in moved if name_of.get(n, ("",))[0] != name]:
                number, name = moved[0]
                yield (
                    f"{start} {number_of[name][1]}: '{name}' is number {number} here, and {number_of[name][0]} there",
                    meaning,
                )
            elif renamed:
                (number, name), (theirs, other) = renamed[0], name_of[renamed[0][0]]
                yield f"{start} {other}: '{name}' here is '{theirs}' there", meaning
            elif meaning.checksum != first.checksum:
                beyond = f"beyond the first {len(meaning.names)}"
                yield f"{start} {first_part.name}, {beyond}", meaning
            for number, name in meaning.names:
                name_of.setdefault(number, (name, part.name))
                number_of.setdefault(name, (number, part.name))
