"""A consumer's shard: as given, or as the launcher of a distributed job says."""

import glob
import os
import re
import sys

from dataprovider import machine
from dataprovider.errors import ConfigError
from dataprovider.options import Shard, ShardOption

_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM numbers its batch, interactive and external steps from here on
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")


def resolve(wanted: ShardOption) -> Shard:
    if wanted == "auto":
        return detect() or (0, 1)
    if wanted is None:
        refuse_several_ranks()
    return wanted or (0, 1)


def refuse_several_ranks() -> None:
    """Raise if a launcher has several ranks. This is for a consumer that has no `world_size`."""
    try:
        _, world_size = detect() or (0, 1)
    except ConfigError:
        # A stray variable is no launcher. But Lightning's further nodes name only a local rank.
        world_size = 1
        if "LOCAL_RANK" in os.environ:
            world_size = _count("WORLD_SIZE") or 1
    if world_size > 1:
        raise ConfigError(
            f"This process is one of {world_size} ranks, but world_size is not set, so every rank "
            "would get the same batches. Add world_size='auto' to give each rank its own rows, or "
            "world_size=1 to give this rank every row."
        )


def detect() -> Shard | None:
    """Frameworks are asked only if the job has imported them."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return _ray_train() or _jax() or _environment()


def _ray_train() -> Shard | None:
    ray, train = sys.modules.get("ray"), sys.modules.get("ray.train")
    if ray and train and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        try:
            context = train.get_context()
            return context.get_world_rank() or 0, context.get_world_size() or 1
        except DeprecationWarning:  # how Ray says that this is a trial of Ray Tune
            return 0, 1
        except RuntimeError:  # an actor, but none of Ray Train's
            return None
    return None


def _jax() -> Shard | None:
    """JAX's processes. On a TPU pod it has several even without `jax.distributed.initialize`."""
    jax = sys.modules.get("jax")
    if jax is None or not hasattr(jax, "process_count"):
        return None
    if getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    # Asking starts JAX's back end, which takes the devices and makes a later `initialize` fail.
    # JAX has no public way to tell whether the back end has started.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is not None and not bridge.backends_are_initialized():
        return None
    if jax.process_count() == 1:
        return None  # Another launcher may have started several such processes.
    return jax.process_index(), jax.process_count()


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
    # With --mpi=pmi2, SLURM sets MPICH's variables for an interactive shell too. mpiexec's own come with a local size.
    from_shell = _is_slurm_shell() and "PMI_JOBID" in env and "MPI_LOCALNRANKS" not in env
    if "PMI_RANK" in env and "PMI_SIZE" in env and not from_shell:
        pairs.append(("PMI_RANK", "PMI_SIZE"))
    if _is_slurm_task():
        pairs.append(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"))
    return _first_of(pairs)


def _first_of(pairs: list[tuple[str, str]]) -> Shard | None:
    env = os.environ
    for rank, size in pairs:
        if rank in env or size in env:
            return _checked(_number(rank), size)
    return None if env.get("LOCAL_RANK", "0").strip() == "0" else _checked(_number("RANK"), "WORLD_SIZE")


def _is_slurm_task() -> bool:
    """A batch script and an interactive shell have SLURM's variables too, though each is one process."""
    env = os.environ
    is_script = "SLURM_STEP_ID" not in env and env.get("ENVIRONMENT") == "BATCH"
    return "SLURM_PROCID" in env and not is_script and not _is_slurm_shell()


def _is_slurm_shell() -> bool:
    """That of `salloc` or `srun --pty`. An `srun` in such a shell hands SLURM_PTY_PORT on, but not its terminal."""
    env = os.environ
    if env.get("SLURM_STEP_ID", "").isdecimal() and int(env["SLURM_STEP_ID"]) >= _SPECIAL_STEPS:
        return True
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    import psutil

    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    except (KeyError, ValueError, psutil.Error):
        return True


def ranks_on_this_machine() -> int:
    return _ranks_of_inner_launcher() or _count(*_LOCAL_SIZES) or 1


def cpus_of_this_rank() -> int:
    """torchrun and Lightning leave their ranks the same CPUs, while `srun` and MPI often bind each to its own."""
    own = machine.cpus()
    if n_ranks := _ranks_of_inner_launcher():
        return max(1, own // n_ranks)
    if (n_ranks := _count(*_LOCAL_SIZES) or 1) == 1:
        return own
    of_all_ranks = min(_count("SLURM_CPUS_ON_NODE") or machine.UNLIMITED, machine.all_cpus())
    return max(1, min(own, _count("SLURM_CPUS_PER_TASK") or of_all_ranks // n_ranks))


def _ranks_of_inner_launcher() -> int | None:
    """Lightning does not say how many of its ranks a machine has. On several machines, each has one for each GPU."""
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env or "RANK" in env or "LOCAL_RANK" not in env or not (total := _count("WORLD_SIZE")):
        return _count("LOCAL_WORLD_SIZE")
    if env.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1"):
        return total
    visible = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return min(total, len(visible) if visible[0] else len(glob.glob("/dev/nvidia[0-9]*")) or total)


def _count(*names: str) -> int | None:
    """The number at the start of the first of these variables that has one. SLURM writes `4(x2)` for two machines."""
    usable = (name for name in names if not name.startswith("SLURM") or _is_slurm_task())
    return next((int(found[0]) for name in usable if (found := re.match(r"[1-9]\d*", os.environ.get(name, "")))), None)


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
