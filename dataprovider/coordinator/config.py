"""What a coordinator is told as it starts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dataprovider.catalog.catalog import Catalog
from dataprovider.catalog.identity import identity_of
from dataprovider.comm.control import ServiceInfo
from dataprovider.errors import ConfigError
from dataprovider.options import Options
from dataprovider.plan.stream import ORDER_VERSION

Lifetime = Literal["owned", "detached", "on demand"]
"""A coordinator ends with the process that started it, or when told to, or once it has had no consumer for a while."""


@dataclass(frozen=True, kw_only=True)
class CoordinatorConfig:
    """The options, and what is known of the user's code. That itself travels apart, and only to the workers."""

    options: Options
    processed: bool  # whether there is a `process_function`
    folder: Path = Path()
    lifetime: Lifetime = "owned"
    n_writers: int = 0
    writers_batches: Callable[[], Iterable[object]] = tuple  # connects to this coordinator, in a writer's process
    # Of a named service:
    name: str | None = None
    summary: dict[str, str] = field(default_factory=dict)
    config_file: str | None = None
    delivery: bytes | None = None

    @property
    def is_one_rank(self) -> bool:
        """Whether other ranks on this machine have providers of their own."""
        return self.name is None and self.options.shard is not None

    @property
    def expects_company(self) -> bool:
        return self.name is not None or self.options.n_generators + self.n_writers > 1

    def check(self, catalog: Catalog) -> None:
        """Refuse options that do not suit the data."""
        options, contents = self.options, catalog.at_start
        if not self.processed and (listed := [each.name for each in contents.fields if each.ragged == "list"]):
            raise ConfigError(f"{listed[0]!r} has ragged='list', which needs a process_function to make arrays of it.")
        if catalog.longest_first and any(each.ragged == "concat" for each in contents.fields):
            raise ConfigError("longest_first sorts a batch's rows, which ragged='concat' has joined. Leave one out.")
        if not options.wrap_examples and not contents.rules.weights and (options.epoch_size or 0) > catalog.n_rows:
            raise ConfigError(
                f"epoch_size is {options.epoch_size:,}, but there are {catalog.n_rows:,} rows, and wrap_examples=False "
                "forbids repeating them. Change one of the two."
            )

    def service_info(self, catalog: Catalog, n_buckets: int) -> ServiceInfo:
        identity = identity_of(catalog, ORDER_VERSION)
        has_other_sizes = catalog.at_start.rules.windowed_before_order_3
        return ServiceInfo(
            rules=catalog.at_start.rules,
            identity=identity,
            identity_before_order_3=identity_of(catalog, 2) if has_other_sizes else identity,
            files=catalog.at_start.files,
            classes=catalog.classes.by_index,
            class_places=list(zip(catalog.classes.names, catalog.classes.indices, strict=True)),
            left_out=list(catalog.classes.left_out),
            weights=catalog.at_start.weights_by_place,
            fields={each.name: (each.type_name, each.shape) for each in catalog.at_start.fields},
            processed=self.processed,
            warnings=catalog.warnings,
            seed=self.options.seed,
            batch_size=self.options.batch_size,
            shard=self.options.shard,
            max_batches=self.options.max_batches,
            n_buckets=n_buckets,
            live=bool(catalog.live),
            shared=self.expects_company,
            named=self.name is not None,
            recipe=self.summary,
            config=self.config_file,
            delivery=self.delivery,
        )
