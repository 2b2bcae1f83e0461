"""A consumer's shard: as given, or as the launcher of a distributed job says."""

from typing import Any

from dataprovider.errors import ConfigError


def shard(rank: Any, world_size: Any) -> dict[str, Any]:
    """The options `rank` and `world_size`; neither if the consumer is unsharded."""
    if rank is None and world_size is None:
        return {}
    if world_size is None or (rank is None and world_size != 1):
        raise ConfigError("rank and world_size go together. Give both, or world_size='auto'.")
    return {"rank": rank or 0, "world_size": world_size}
