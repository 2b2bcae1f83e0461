"""Stop a module that starts a provider as it is imported from starting them without end.

A worker imports the modules that the user's functions and sources come from. If such a module
starts a provider at its top level, so does the worker, and so would the workers of that provider.
One level of that is allowed, since the inner provider may need nothing from the module.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dataprovider.errors import ConfigError

# How many workers were loading the user's code when they started this process or its ancestors.
_DEPTH = "DATAPROVIDER_LOADING_DEPTH"


@contextmanager
def loading() -> Iterator[None]:
    """Mark the time in which a worker imports the user's code. New processes inherit the mark."""
    depth = os.environ.get(_DEPTH, "0")
    os.environ[_DEPTH] = str(int(depth) + 1)
    try:
        yield
    finally:
        os.environ[_DEPTH] = depth


def is_in_worker() -> bool:
    """Return whether this is a worker that has begun to load the user's code, or a child of one."""
    return _DEPTH in os.environ


def refuse_endless_start() -> None:
    if int(os.environ.get(_DEPTH, "0")) > 1:
        raise ConfigError(
            "A module starts a provider as it is imported, and that provider's workers must import "
            "the module for a function or a source, which would go on for ever. Start the provider "
            'inside a function, or under `if __name__ == "__main__":`.'
        )
