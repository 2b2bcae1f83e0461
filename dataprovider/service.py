"""Named services: find them, start them, connect to them and stop them."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from dataprovider.comm import control, runtime
from dataprovider.comm.control import ServiceInfo
from dataprovider.comm.statistics import Statistics
from dataprovider.config.modules import import_beside
from dataprovider.config.recipe import Recipe
from dataprovider.errors import ConfigError, ServiceError, nearest, shown
from dataprovider.files.paths import PathLike
from dataprovider.generator import connection
from dataprovider.generator.coordinator_feed import CoordinatorFeed
from dataprovider.generator.handle import GeneratorHandle
from dataprovider.generator.launch import Coordinator, NameTaken
from dataprovider.generator.position import Position
from dataprovider.options import check_option, shard_of
from dataprovider.provider import DataProvider
from dataprovider.text import warn

_ATTEMPTS = 10  # a service can end between one job's start of it and another's connection
_ANSWER_SECONDS = 10.0


def connect(
    name: str,
    *,
    start: PathLike | DataProvider | None = None,
    rank: int | None = None,
    world_size: int | Literal["auto"] | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    delivery_function: Callable[..., Any] | None = None,
) -> GeneratorHandle:
    """A handle on the service called `name`.

    Args:
        start: A config path or an unstarted provider. It starts the service if none of this name runs, and such a
            service ends a minute after its last consumer left. One that runs must have the same sources and options.
        rank, world_size, seed, batch_size, delivery_function: This consumer's own, in place of the service's.
    """
    folder, shard = (
        runtime.folder_of(runtime.check_name(name)),
        shard_of(check_option("rank", rank), check_option("world_size", world_size)),
    )
    delivery = check_option("delivery_function", delivery_function)
    own = {} if seed is None else {"seed": check_option("seed", seed)}
    own |= {} if batch_size is None else {"batch_size": check_option("batch_size", batch_size)}
    recipe = None if start is None else _recipe_of(start)
    if recipe:
        shard, delivery = shard or recipe.options.shard, delivery or recipe.options.delivery_function

    def check(info: ServiceInfo) -> None:
        if recipe:
            _compare(name, info.recipe, recipe.summary())

    for _ in range(_ATTEMPTS):
        try:
            position = Position(partial(CoordinatorFeed, folder), shard, own, check)
        except connection.Unreachable:
            if recipe is None:
                raise _not_running(name, " Run `dataprovider serve`, or give connect() a start=.") from None
            with suppress(NameTaken):
                # The shard is this consumer's alone, and no default for others.
                Coordinator(recipe.with_options(rank=None, world_size=None), name, "on demand")
        else:
            for text in position.info.warnings:
                warn(text)
            return GeneratorHandle(position, delivery if delivery or recipe else _delivery_of(position.info))
    raise ServiceError(f"The service {name!r} keeps ending as soon as it starts. See {runtime.log_file(folder)}.")


def _recipe_of(start: PathLike | DataProvider) -> Recipe:
    if not isinstance(start, str | Path | DataProvider):
        raise ConfigError(f"start= takes a config path or a DataProvider, not {shown(start)}.")
    provider = start if isinstance(start, DataProvider) else DataProvider.from_config(start)
    if provider._recipe.options.n_readers == 0:
        raise ConfigError("A service needs readers of its own, so it cannot have n_readers=0. Leave n_readers out.")
    if provider._running:
        raise ConfigError("start= takes a provider that has not been started, and this one is running.")
    return provider._recipe


def _compare(name: str, theirs: dict[str, str], ours: dict[str, str]) -> None:
    differences = [
        f"{key} is {theirs[key]} there and {ours[key]} here" for key in ours if theirs.get(key, ours[key]) != ours[key]
    ]
    if differences:
        raise ServiceError(
            f"The service {name!r} runs with other sources or options: {'; '.join(differences)}. Use another name, or "
            f"run `dataprovider stop {name}`."
        )


def _delivery_of(info: ServiceInfo) -> Callable[..., Any] | None:
    if info.delivery is None:
        return None
    try:
        function: Callable[..., Any] = pickle.loads(info.delivery)
    except ModuleNotFoundError as error:
        try:
            import_beside(Path(info.config or ".").parent, error.name or "")
            function = pickle.loads(info.delivery)
        except ImportError:
            raise ConfigError(f"The service's delivery_function cannot be loaded here: {error}.") from None
    return function


def serve(config: PathLike, name: str, detach: bool) -> Coordinator:
    return Coordinator(_recipe_of(config), runtime.check_name(name), "detached" if detach else "owned")


def running() -> list[str]:
    return [name for name in runtime.names() if runtime.claimed(runtime.folder_of(name))]


def status(name: str) -> Statistics:
    try:
        return connection.ask(runtime.folder_of(name), _ANSWER_SECONDS)
    except connection.Unreachable:
        raise _not_running(name) from None


def stop(name: str) -> None:
    """Return once the service has ended."""
    folder = runtime.folder_of(name)
    try:
        lifeline = connection.dial(folder, generator=False)
    except connection.Unreachable:
        raise _not_running(name) from None
    with lifeline:
        lifeline.send(control.Stop())
        lifeline.receive()


def _not_running(name: str, cure: str = "") -> ServiceError:
    others = running()
    return connection.Unreachable(
        f"No service named {name!r} is running.{f' {nearest(name, others)}' if others else ''}{cure}"
    )
