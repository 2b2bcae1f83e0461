"""Finds the trainer that is calling a handle.

Lightning and Keras tell a loader neither which trainer reads it nor how far that trainer has
come, and an exact resume needs both. Both can be learnt from the trainer's running method.
"""

import inspect
from collections.abc import Iterator
from types import FrameType


def running_methods(owner: type | tuple[type, ...]) -> Iterator[FrameType]:
    """Yield the frames of this thread whose `self` is an instance of `owner`, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and issubclass(type(frame.f_locals.get("self")), owner):
            yield frame
        frame = frame.f_back
