"""A consumer's shard: as given, or as the launcher of a distributed job says."""

import os
import sys
import warnings
from contextlib import suppress
from typing import Any, Literal

from dataprovider.config.options import whole
from dataprovider.errors import ConfigError

Shard = tuple[int, int]
"""(rank, world size)"""
ShardOption = Shard | Literal["auto"] | None


def shard_option(rank: Any, world_size: Any) -> ShardOption:
    """The options `rank` and `world_size`, checked."""
    if isinstance(world_size, str) and world_size == "auto":
        if rank is not None:
            raise ConfigError("world_size='auto' finds the rank too. Leave rank out, or give both as numbers.")
        return "auto"
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and whole("world_size", world_size, otherwise=", or 'auto'") != 1):
        raise ConfigError("rank and world_size go together. Give both, or world_size='auto'.")
    shard = whole("rank", 0 if rank is None else rank, 0), whole("world_size", world_size, otherwise=", or 'auto'")
    if shard[0] >= shard[1]:
        raise ConfigError(f"rank must be below world_size, which is {shard[1]}, and not {shard[0]}.")
    return shard


def resolve(wanted: ShardOption) -> Shard:
    if wanted == "auto":
        return detect() or (0, 1)
    if wanted is None:
        with suppress(ConfigError):
            if (found := detect()) and found[1] > 1:
                warnings.warn(
                    f"This process is rank {found[0]} of {found[1]}, but world_size is not set, so every rank gets "
                    "the same batches. Set world_size='auto', or rank=0 and world_size=1 if that is what you want.",
                    stacklevel=4,
                )
    return wanted or (0, 1)


def detect() -> Shard | None:
    """Frameworks are asked only if the job has imported them."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return _ray_train() or _environment()


def _ray_train() -> Shard | None:
    ray, train = sys.modules.get("ray"), sys.modules.get("ray.train")
    if ray and train and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        with suppress(RuntimeError):  # an actor, but none of Ray Train's
            context = train.get_context()
            return context.get_world_rank(), context.get_world_size() or 1
    return None


def _environment() -> Shard | None:
    """The innermost launcher comes first, since torchrun often runs inside a SLURM task."""
    env = os.environ
    if "RANK" not in env and "LOCAL_RANK" in env and "WORLD_SIZE" in env:  # Lightning's launcher
        node = _number("NODE_RANK") if "NODE_RANK" in env else 0
        if node and "LOCAL_WORLD_SIZE" not in env:
            raise ConfigError(
                f"NODE_RANK is {node}, but neither RANK nor LOCAL_WORLD_SIZE is set. Start the provider once "
                "torch.distributed is initialised (in train_dataloader, say), or give rank and world_size."
            )
        return _checked((node and node * _number("LOCAL_WORLD_SIZE")) + _number("LOCAL_RANK"), "WORLD_SIZE")
    pairs = [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
    # A batch script has these variables too, though it is one process until it calls srun.
    if "SLURM_STEP_ID" in env or env.get("ENVIRONMENT") != "BATCH":
        pairs.append(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"))
    for rank, size in pairs:
        if rank in env or size in env:
            return _checked(_number(rank), size)
    return _checked(_number("RANK"), "WORLD_SIZE") if "LOCAL_RANK" in env else None


def _number(name: str) -> int:
    value = os.environ.get(name)
    if value is None or not value.strip().isdecimal():
        state = "is not set" if value is None else f"is {value!r}"
        raise ConfigError(
            f"world_size='auto' found only part of a launcher's settings: {name} {state}. Set it to a number, or give "
            "rank and world_size."
        )
    return int(value)


def _checked(rank: int, size: str) -> Shard:
    if rank >= _number(size):
        raise ConfigError(f"The launcher's settings disagree: the rank is {rank}, and {size} is {_number(size)}.")
    return rank, _number(size)
