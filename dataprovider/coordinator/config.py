"""What a coordinator is told as it starts."""

import dataclasses
from pathlib import Path
from typing import Literal

from dataprovider.config.launcher import Shard, ShardOption
from dataprovider.config.options import Options

Life = Literal["owned", "detached", "on demand"]
"""A coordinator ends with the process that started it, or when told to, or once it has had no consumer for a while."""


@dataclasses.dataclass(frozen=True)
class CoordinatorConfig:
    """What the coordinator itself is told. The user's code travels apart from it."""

    options: Options
    folder: Path
    name: str | None
    life: Life
    processed: bool
    summary: dict[str, str]
    config: str | None
    shard: ShardOption
    delivery: bytes | None
    n_writers: int
    writers_shard: Shard
