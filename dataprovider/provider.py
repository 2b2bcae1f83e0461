"""`DataProvider`: a coordinator of this job's own, and its handles."""

import dataclasses
import importlib.util
import inspect
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import cloudpickle

from dataprovider import checks, pickling
from dataprovider.comm.driver import CommDriver
from dataprovider.config import specifications, toml
from dataprovider.config.recipe import Recipe
from dataprovider.errors import ConfigError, shown, some
from dataprovider.files.paths import PathLike
from dataprovider.generator import display, running_providers
from dataprovider.generator.coordinator_feed import CoordinatorFeed
from dataprovider.generator.feed import Feed
from dataprovider.generator.handle import UNKNOWN, GeneratorHandle
from dataprovider.generator.launch import Coordinator, sending
from dataprovider.generator.local_feed import LocalProvider
from dataprovider.generator.position import Position
from dataprovider.options import OPTIONS, Options
from dataprovider.sources.source import Source
from dataprovider.text import warn
from dataprovider.writing.writer import H5Writer

Auto = Literal["auto"]
Function = Callable[..., Any]


class DataProvider(GeneratorHandle):
    """Shuffled, class-mixed batches, read by worker processes. docs/reference.md describes every option.

    `with`, `start()` or the first use starts it. It stands in for its first handle.

    Args:
        sources: One source or a list. A row `[path, datasets, class_name, weight]` is short for a source.
    """

    def __init__(
        self,
        sources: Source | Sequence[Any],
        *,
        batch_size: int | None = None,
        shuffle: bool | Literal["once"] = True,
        seed: int = 0,
        shuffle_window: int | str = "auto",
        drop_last: bool = False,
        class_weights: Mapping[Any, float] | Literal["balanced"] | None = None,
        class_index_map: Mapping[Any, int | None] | Sequence[Any] | None = None,
        epoch_size: int | None = None,
        wrap_examples: bool = True,
        max_batches: int | None = None,
        rank: int | None = None,
        world_size: int | Auto | None = None,
        even_batches: bool = True,
        make_class_index: bool | None = None,
        make_one_hot: bool = False,
        make_file_index: bool = False,
        filter_function: Function | Mapping[Any, Function] | None = None,
        process_function: Function | None = None,
        delivery_function: Function | None = None,
        n_readers: int | Auto = "auto",
        n_fillers: int | Auto = "auto",
        read_multiplier: int | Auto = "auto",
        n_buckets: int | Auto = "auto",
        cache_size: int | str = "auto",
        disk_cache: PathLike | None = None,
        disk_cache_size: int | str | None = None,
        comm_driver: Literal["queue", "zmq"] | CommDriver = "queue",
        n_generators: int = 1,
        worker_init_function: Function | None = None,
        writers: Sequence[H5Writer] = (),
        worker_timeout: float | None = 600,
        **misspelt: Any,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in OPTIONS} | misspelt
        self._given = given | {"sources": sources}
        resolved, given["class_weights"] = specifications.resolve(sources, class_weights)
        self._recipe = Recipe(resolved, Options.checked(given))
        self._delivery = self._recipe.options.delivery_function
        self._coordinator: Coordinator | None = None
        self._running = False
        self._positions: list[Position] = []
        self._handles: list[GeneratorHandle] = []
        self._pid, self._lock = os.getpid(), threading.RLock()

    @classmethod
    def from_config(cls, path: PathLike, **overrides: Any) -> Self:
        """A provider from a TOML file. Keyword arguments take the place of the file's options."""
        sources, given = toml.load(path, overrides)
        file = str(Path(path).expanduser().absolute())
        try:
            provider = cls(sources, **given)
        except ConfigError as error:
            raise ConfigError(f"{file}: {error}") from None
        provider._recipe = dataclasses.replace(provider._recipe, config_file=file)
        return provider

    def start(self) -> Self:
        """Scan the sources and start the workers. After `stop()`, the handles go on from where they were."""
        with self._lock:
            if self._running:
                return self
            open_feed, self._pid = self._launch(), os.getpid()
            self._running, is_first_start = True, not self._positions
            try:
                for position in self._positions:
                    position.reopen(open_feed, self._coordinator)
                while len(self._positions) < self._recipe.options.n_generators:
                    shard, is_for_ray = self._recipe.options.shard, self._recipe.options.uses_ray
                    position = Position(open_feed, shard, keep_alive=self._coordinator, prefetches=not is_for_ray)
                    self._positions.append(position)
                    self._handles.append(GeneratorHandle(self._positions[-1], self._delivery))
                running_providers.add(self, self._positions[0].info, self._recipe)
                for text in self._positions[0].info.warnings if is_first_start else ():
                    warn(text)
            except BaseException:
                self.hard_stop()
                raise
        return self

    def _launch(self) -> Callable[[], Feed]:
        """Start whatever reads, and return the way to a feed of it."""
        recipe = self._recipe
        if recipe.options.n_readers == 0:
            return LocalProvider(recipe)
        if self._positions:  # the writers have had their turn
            recipe = recipe.with_options(writers=())
        self._coordinator = Coordinator(recipe)
        return partial(CoordinatorFeed, self._coordinator.folder)

    def stop(self) -> None:
        """Let the writers finish, and end every process. Batches stay valid, and so does `state_dict()`."""
        self._stop(wait_for_writers=True)

    def hard_stop(self) -> None:
        """End every process at once."""
        self._stop(wait_for_writers=False)

    def _stop(self, wait_for_writers: bool) -> None:
        coordinator, self._coordinator, self._running = self._coordinator, None, False
        running_providers.remove(self)
        try:
            for position in self._positions:
                position.close("The provider has been stopped. Use it inside its `with` block, or call start() again.")
        finally:
            if coordinator and self._pid == os.getpid():
                coordinator.stop(wait_for_writers)

    def close(self) -> None:
        """Detach the first handle, and stop the provider if it has no other."""
        if self._positions:
            self._positions[0].close()
        if all(position.closed for position in self._positions):
            self.stop()

    @property
    def generators(self) -> list[GeneratorHandle]:
        """The `n_generators` handles. Each gets the whole stream."""
        if len(self._handles) < self._recipe.options.n_generators:
            self.start()
        return list(self._handles)

    def ray(self, n_actors: int, **actor_options: Any) -> GeneratorHandle:
        """The same stream and position, with `process_function` and `worker_init_function` run in Ray actors.

        Args:
            actor_options: Ray's own, such as `num_cpus` or `resources`. By default each actor takes one CPU.
        """
        recipe, functions = self._recipe, self._recipe.options
        n_actors = checks.integer("n_actors", n_actors)
        if refused := sorted({"name", "get_if_exists", "lifetime"} & actor_options.keys()):
            raise ConfigError(f"ray() makes and ends actors of its own, so it does not take {', '.join(refused)}.")
        if importlib.util.find_spec("ray") is None:
            raise ConfigError("ray() needs Ray. Run `pip install ray`, or install the extra 'ray'.")
        from dataprovider.integrations.ray.actors import Settings
        from dataprovider.integrations.ray.handle import RayHandle

        if functions.process_function is None:
            return self  # the actors would have nothing to do
        with sending("process_function or worker_init_function"):
            code = (functions.process_function, functions.worker_init_function)
            pickled = pickling.dumps(pickling.with_hdf5_plugins(code))
        self._recipe = recipe.with_options(uses_ray=True)
        for position in self._positions[:1]:
            position.prefetches = False
        settings = Settings(
            n_actors=n_actors,
            actor_options=actor_options,
            functions=pickled,
            import_path=recipe.import_path,
            timeout=recipe.options.worker_timeout,
        )
        return RayHandle(self, settings)

    @property
    def _position(self) -> Position:
        if not self._positions:
            self.start()
        return self._positions[0]

    def _option_in_force(self, name: str) -> Any:
        return vars(self).get("_given", {}).get(name, UNKNOWN)

    def __repr__(self) -> str:
        defaults = inspect.signature(DataProvider).parameters
        given = [
            f"{name}={shown(value)}"
            for name, value in self._given.items()
            if name != "sources"
            and not (type(value) is type(defaults[name].default) and value == defaults[name].default)
        ]
        state = display.place_of(self._positions[0]) if self._positions else "not started"
        return f"<{type(self).__name__}({', '.join([some(self._recipe.sources, 3), *given])}): {state}>"

    def _repr_html_(self) -> str | None:
        return super()._repr_html_() if self._positions else None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object = None, *_: object) -> None:
        self._stop(wait_for_writers=kind is None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A provider that has started is pickled as its first handle, and one that has not as itself."""
        return (
            super().__reduce__()
            if self._positions
            else (_restore, (type(self), cloudpickle.dumps(vars(self) | {"_lock": None})))
        )


def _restore(kind: type[DataProvider], members: bytes) -> DataProvider:
    provider = kind.__new__(kind)
    vars(provider).update(cloudpickle.loads(members), _lock=threading.RLock())
    return provider
