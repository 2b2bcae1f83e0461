"""What every kind of server is asked."""

from abc import ABC, abstractmethod

from dataprovider.files.remote.versions import Version

MAX_REQUESTS = 64
"""So many requests may be in flight in one process."""
LISTING_PATIENCE = 12
"""A listing gets so many times the patience of one request, since a long one takes many."""


class Protocol(ABC):
    """The way to one server. `patience` is the seconds after which a silent request is given up."""

    @abstractmethod
    def path_of(self, url: str) -> str:
        """Return what the other methods take for this URL."""

    @abstractmethod
    async def look(self, path: str, patience: float) -> Version:
        """Return the file's version, with its size. Raise `IsADirectoryError` for a folder."""

    @abstractmethod
    async def read(self, path: str, wanted: range, patience: float) -> tuple[bytes, Version]:
        """Return the wanted bytes, or only the first of them, and the version that they are of."""

    async def read_start(self, path: str, count: int, patience: float) -> tuple[bytes, Version]:
        """Return at most `count` first bytes of a file whose size is not known, and its version."""
        return await self.read(path, range(count), patience)

    @abstractmethod
    async def entries(self, path: str, patience: float) -> dict[str, bool]:
        """Return each name in a folder, and whether it is a folder too."""

    async def close(self) -> None:  # noqa: B027
        """Give up the connections. No request is under way any more."""
