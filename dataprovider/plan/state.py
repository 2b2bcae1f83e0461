"""A saved position: what `state_dict()` returns, and the checks that `load_state_dict()` makes."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dataprovider.errors import ConfigError
from dataprovider.plan.schedule import schedule_of
from dataprovider.plan.stream import Count, Detour, Mix, Positive, Rules, Stream

VERSION = 2

_MAX_DETOUR_BYTES = 3600  # so that a stream fits in a message

Identity = dict[str, str | int | bool | None]
"""Everything that must be equal for a position to mean the same rows, under the names that an error should use."""


class State(Struct, frozen=True):
    version: int
    epoch: Count
    batch: Count
    world_size: Positive
    batch_size: Positive
    detour: Detour
    snapshot: tuple[int, ...]
    order: Identity
    order_version: Positive = 1  # this and the next are there from version 2 on
    mix: Mix | None = None


def save(identity: Identity, stream: Stream, epoch: int, batch: int) -> dict[str, Any]:
    order = {"seed": stream.seed, **identity}
    state = State(
        version=VERSION,
        epoch=epoch,
        batch=batch,
        world_size=stream.world_size,
        batch_size=stream.batch_size,
        detour=stream.detour,
        snapshot=stream.snapshot,
        order=order,
        order_version=stream.order_version,
        mix=stream.mix,
    )
    saved: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(state))
    return saved


def parse(saved: object, identity: Identity, seed: int) -> State:
    """Check that `saved` is a state, and of this data in this order."""
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ConfigError(f"The state has format version {version}, and this release reads {VERSION}. Upgrade it.")
    try:
        state = msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise ConfigError(f"This is not what state_dict() returns: {error}.") from None
    differences = [
        f"{name} was {state.order.get(name)!r} and is now {value!r}"
        for name, value in {"seed": seed, **identity}.items()
        if state.order.get(name) != value
    ]
    if differences:
        raise ConfigError(
            f"The state was saved with other data or another order: {'; '.join(differences)}. Restore those to resume, "
            f"or call set_epoch({state.epoch}) to start that epoch afresh."
        )
    return state


def resume(state: State, rules: Rules, own: Stream) -> tuple[Stream, int, int]:
    """The stream, epoch and batch at which the consumer of `own` goes on."""
    if state.mix and (len(state.mix.weights) != len(rules.class_counts) or state.mix.file):
        raise ConfigError(
            f"The state has weights for {len(state.mix.weights):,} classes, and the data has "
            f"{len(rules.class_counts):,}. Restore the data that it was saved with."
        )
    saved = Stream(own.seed, state.batch_size, 0, state.world_size, state.detour, state.snapshot, mix=state.mix)
    before = schedule_of(rules, saved)
    if state.batch > before.length(state.epoch) or state.epoch < state.detour.epoch:
        raise ConfigError(f"The state is damaged: epoch {state.epoch} has no batch {state.batch:,}.")
    same = (state.world_size, state.batch_size) == (own.world_size, own.batch_size)
    detour = state.detour if same else before.changed(state.epoch, state.batch)
    if len(msgspec.msgpack.encode(detour)) > _MAX_DETOUR_BYTES:
        raise ConfigError(
            f"world_size or batch_size has changed {len(detour.history):,} times in epoch {state.epoch}, which is the "
            f"limit. Resume with the sizes of the state, or call set_epoch({state.epoch + 1}) to leave the rest out."
        )
    order_version = state.order_version if state.version > 1 else 1
    stream = replace(own, detour=detour, snapshot=state.snapshot, order_version=order_version, mix=state.mix)
    return stream, state.epoch, state.batch if same else 0
