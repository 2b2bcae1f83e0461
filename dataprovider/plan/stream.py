"""The records that, with the data, decide every delivered row."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]

ORDER_VERSION = 2
"""Version 1 gives rare classes no share of the shuffle window. Nothing else differs."""


class Rules(Struct, frozen=True):
    """The options and sizes that all consumers of a provider share."""

    shuffle: bool | Literal["once"]
    drop_last: bool
    even_batches: bool
    wrap_examples: bool
    epoch_size: int | None
    n_rows: int
    weights: tuple[float, ...]  # of the classes with a weight above zero; empty if there are no weights
    class_rows: tuple[int, ...]  # of the same classes
    windowed: bool
    class_counts: tuple[int, ...] = ()  # of every class, by its place among the names


class Detour(Struct, frozen=True, array_like=True):
    """What a change of `world_size`, `batch_size` or the weights has left behind."""

    epoch: Count = 0  # the epoch of the latest change
    # (world size, batch size, steps) that this epoch ran with before it
    history: tuple[tuple[Positive, Positive, Count], ...] = ()
    # (pass, lanes): unweighted passes up to this one were begun with so many lanes, and must end with them
    lanes: tuple[tuple[Count, Positive], ...] = ()
    restarts: Count = 0  # how often weighted classes have started a new pass

    def steps_before(self, epoch: int) -> int:
        """Those that `epoch` had before the latest change."""
        return sum(steps for _, _, steps in self.history) if epoch == self.epoch else 0


class Mix(Struct, frozen=True, omit_defaults=True):
    """The weights that `set_class_weights` has put in the place of the provider's."""

    weights: tuple[Annotated[float, Meta(ge=0)], ...]  # of every class, by its place among the names
    epoch_rows: Count = 0  # that the detour's epoch keeps, where its length would depend on the weights
    file: str = ""  # in a message only: it has the weights, since they are too many for that


class Stream(Struct, frozen=True, array_like=True):
    """One consumer's series of batches. Consumers with equal streams can share buckets."""

    seed: Count
    batch_size: Positive
    rank: Count
    world_size: Positive
    detour: Detour = Detour()
    snapshot: tuple[int, ...] = ()  # the version of each source that changes between epochs
    order_version: Positive = ORDER_VERSION  # a job that resumes an older state stays in the older order
    mix: Mix | None = None
    raw: bool = False  # the consumer has `process_function` run elsewhere


def drawn_classes(rules: Rules, mix: Mix) -> dict[int, float]:
    """By place, the weights of the classes that a mix draws on."""
    pairs = enumerate(zip(mix.weights, rules.class_counts, strict=True))
    return {place: weight for place, (weight, n_rows) in pairs if weight and n_rows}
