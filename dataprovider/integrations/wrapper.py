"""The base of handles that stand on another one."""

from typing import Any, Self

from dataprovider.generator.handle import GeneratorHandle
from dataprovider.generator.position import Position, Relay


class Wrapper(GeneratorHandle):
    """It has the position of the handle that made it, and closes that with itself."""

    def __init__(self, handle: GeneratorHandle) -> None:
        self._handle = handle

    @property
    def _position(self) -> Position:
        return self._handle._position

    @property
    def _relay(self) -> Relay:
        return self._handle._relay

    def _option_in_force(self, name: str) -> Any:
        return self._handle._option_in_force(name)

    def _repr_html_(self) -> str | None:
        return self._handle._repr_html_()

    def close(self) -> None:
        self._handle.close()

    def __enter__(self) -> Self:
        self._handle.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._handle.__exit__(*details)
