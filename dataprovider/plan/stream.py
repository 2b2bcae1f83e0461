"""The records that, with the data, decide every delivered row."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]

ORDER_VERSION = 3
"""A job that resumes a state stays in that state's order. The orders differ only in these points:

- Order 2 gives rare classes a share of the shuffle window.
- Order 3 varies which classes meet, where there are more of them than a batch has rows.
- Order 3 has smaller blocks or a larger shuffle window, where sorted classes would come clumped.
"""

ClassMode = Literal["whole", "tape", "paced"]
"""How a weighted class is shuffled. `progress.py` describes the three ways."""


class Sampling(Struct, frozen=True):
    """A sampler, without any of the user's code or values."""

    kind: Literal["weighted", "group", "length", "own"]
    title: str  # for a saved state
    by: str | None = None  # of groups: "class", "file", "shape" or "field"
    size: int | None = None  # the rows of each group in a batch, if that has several groups
    budget: int | None = None
    is_sum: bool = False  # whether the budget counts the sum of the lengths, or the padded size


class Rules(Struct, frozen=True):
    """The options and sizes that all consumers of a provider share."""

    shuffle: bool | Literal["once"]
    drop_last: bool
    even_batches: bool
    wrap_examples: bool
    epoch_size: int | None
    n_rows: int
    # of the classes with a weight above zero; empty if there are no weights
    weights: tuple[float, ...]
    class_rows: tuple[int, ...]  # of the same classes
    windowed: bool
    class_counts: tuple[int, ...] = ()  # of every class, by its place among the names
    class_places: tuple[int, ...] = ()  # of the classes with a weight above zero
    class_modes: tuple[ClassMode, ...] = ()  # of every class; empty if all are "whole"
    sweep_rows: int | None = None  # as in `Layout`
    # though a larger shuffle window now holds all of the data
    windowed_before_order_3: bool = False
    sampling: Sampling | None = None

    def mode_of(self, place: int) -> ClassMode:
        return self.class_modes[place] if self.class_modes else "whole"

    def is_windowed(self, order_version: int) -> bool:
        return self.windowed or (self.windowed_before_order_3 and order_version < 3)


class Leg(Struct, frozen=True, array_like=True):
    """The part of a class's pass that a job went through with one world size."""

    lanes: Positive
    passed: Count  # rows of the pass, over all lanes
    lag: int = 0  # of a paced class: how many more rows each lane had passed than it had given
    left_at: Count | None = None  # the position of a class that was `InStep` during the leg


class Track(Struct, frozen=True, array_like=True):
    """Where one weighted class stands. `progress.py` has the arithmetic."""

    taken: Count = 0  # rows that it has given, over all ranks
    # of a paced class: rows of a lane passed in this leg
    clock: Annotated[float, Meta(ge=0)] | None = None
    origin: Count = 0  # what `taken` was when this leg began
    number: Count = 0  # of the pass that was under way then
    legs: tuple[Leg, ...] = ()  # the earlier ones of that pass

    @property
    def position(self) -> int:
        """The rows that the class has given in this leg."""
        return self.taken - self.origin


class Progress(Struct, frozen=True, array_like=True):
    """Where the weighted classes stood at the latest change.

    Without tracks, all are at their start.
    """

    tracks: tuple[Track, ...] = ()  # of every class, by its place among the names
    counts_checksum: int = 0  # of the classes' sizes, which a sample store may change


class Detour(Struct, frozen=True, array_like=True):
    """What a change of `world_size`, `batch_size` or the weights has left behind."""

    epoch: Count = 0  # the epoch of the latest change
    # (world size, batch size, steps) that this epoch ran with before it
    history: tuple[tuple[Positive, Positive, Count], ...] = ()
    # (pass, lanes): unweighted passes up to this one were begun with so many lanes, and must end
    # with them
    lanes: tuple[tuple[Count, Positive], ...] = ()
    restarts: Count = 0  # how often an older release had weighted classes start a new pass
    progress: Progress | None = None  # None until a change, and after those of an older release

    def steps_before(self, epoch: int) -> int:
        """Those that `epoch` had before the latest change."""
        return sum(steps for _, _, steps in self.history) if epoch == self.epoch else 0


class Mix(Struct, frozen=True, omit_defaults=True):
    """The weights that `set_class_weights` has put in the place of the provider's."""

    # of every class, by its place among the names
    weights: tuple[Annotated[float, Meta(ge=0)], ...]
    # that the detour's epoch has at most, where its length would depend on the weights
    epoch_rows: Count = 0


class Stream(Struct, frozen=True, array_like=True):
    """One consumer's series of batches. Consumers with equal streams can share buckets."""

    seed: Count
    batch_size: Positive
    rank: Count
    world_size: Positive
    detour: Detour = Detour()
    snapshot: tuple[int, ...] = ()  # the version of each source that changes between epochs
    # a job that resumes an older state stays in the older order
    order_version: Positive = ORDER_VERSION
    mix: Mix | None = None
    raw: bool = False  # the consumer has `process_function` run elsewhere
    parked: tuple[Count, Count, bytes] | None = None  # in a message only; see `memory/streams.py`

    def afresh(self) -> "Stream":
        """Return the stream as if it had always had its present sizes and weights."""
        if self.mix is None:
            return replace(self, detour=Detour())
        progress = None if self.detour.progress is None else Progress()
        return replace(self, detour=Detour(progress=progress), mix=Mix(self.mix.weights))


def drawn_classes(rules: Rules, mix: Mix) -> dict[int, float]:
    """By place, the weights of the classes that a mix draws on."""
    pairs = enumerate(zip(mix.weights, rules.class_counts, strict=True))
    return {place: weight for place, (weight, n_rows) in pairs if weight and n_rows}
