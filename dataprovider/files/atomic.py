"""A file that appears complete or not at all."""

import io
import os
from contextlib import suppress
from typing import Any, Self

from dataprovider.errors import ConfigError, DataError
from dataprovider.memory import segment


class AtomicFile(io.RawIOBase):
    """It has no name until it is complete, so a kill leaves nothing.

    Where that cannot be, it has a hidden one.

    A failed write is only noted, for `check` to raise: HDF5 cannot even close a file once a write
    to it has failed.
    """

    def __init__(self, path: str, overwrite: bool) -> None:
        self._path, self._overwrite = os.path.realpath(path), overwrite
        folder, name = os.path.split(self._path)
        self._hidden = os.path.join(folder, f".{name[:100]}.{os.urandom(4).hex()}.partial")
        self._position, self._error = 0, OSError()
        if os.path.isdir(path):
            raise ConfigError(f"{path} is a folder. Name a file to write.")
        self._refuse_to_replace()
        try:
            os.makedirs(folder, exist_ok=True)
            try:
                os.stat("/proc/self/fd")
                self._fd, self._nameless = os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666), True
            except (OSError, AttributeError):
                self._fd, self._nameless = (
                    os.open(self._hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666),
                    False,
                )
        except OSError as error:
            raise ConfigError(f"Cannot write in {folder}: {error.strerror}.") from None

    def _refuse_to_replace(self) -> None:
        if not self._overwrite and os.path.lexists(self._path):
            raise ConfigError(
                f"{self._path} exists. To replace it, "
                "ask for that with overwrite=True or --overwrite."
            )

    def writable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset
            + (0, self._position, whence == os.SEEK_END and os.fstat(self._fd).st_size)[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._fd, [buffer], self._position)
        self._position += count
        return count

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        try:
            segment.write(self._fd, self._position, data)
        except OSError as error:
            self._error = error
        self._position += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            os.ftruncate(self._fd, size or 0)
        except OSError as error:
            self._error = error
        return size or 0

    def check(self) -> None:
        if self._error.errno:
            raise DataError(
                f"{self._path} was not written, and is as it was: {self._error.strerror}."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        try:
            if kind is None or self._error.errno:
                self.check()
                self._publish()
        except OSError as error:
            self._error = error
            self.check()
        finally:
            self.discard()

    def _publish(self) -> None:
        if os.path.exists(self._path) or not self._nameless:
            # an old file must outlast a power cut, and NFS may report a full disk only now
            os.fsync(self._fd)
        if self._nameless:
            # A directory descriptor makes Python call linkat, which can follow the link in /proc.
            target = self._hidden if self._overwrite else self._path
            try:
                os.link(f"/proc/self/fd/{self._fd}", target, src_dir_fd=self._fd)
            except FileExistsError:
                self._refuse_to_replace()
            if not self._overwrite:
                return
        self._refuse_to_replace()
        os.replace(self._hidden, self._path)

    def discard(self) -> None:
        os.close(self._fd)
        with suppress(FileNotFoundError):
            os.unlink(self._hidden)
