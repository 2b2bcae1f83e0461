"""Weights that are too many for a message. They wait in a file in the coordinator's folder, for its fillers."""

import os
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from dataprovider.errors import ServiceError
from dataprovider.plan.stream import Stream

_MAX_IN_A_MESSAGE = 16


class MixFile:
    """One generator's latest weights. No other uses the file, so it may go as soon as that one has moved on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._weights: tuple[float, ...] = ()
        self._path: Path | None = None

    def shortened(self, stream: Stream) -> Stream:
        """A stream that fits in a message."""
        if stream.mix is None or len(stream.mix.weights) <= _MAX_IN_A_MESSAGE:
            return stream
        if self._path is None or stream.mix.weights != self._weights:
            self.remove()
            path = self._folder / f"mix-{os.urandom(8).hex()}"
            try:
                path.write_bytes(np.array(stream.mix.weights).tobytes())
            except OSError as error:
                raise ServiceError(f"Cannot hand the weights over through {self._folder}: {error.strerror}.") from None
            self._weights, self._path = stream.mix.weights, path
        return replace(stream, mix=replace(stream.mix, weights=(), file=self._path.name))

    def remove(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
        self._path = None


def restored(stream: Stream, folder: Path) -> Stream:
    if stream.mix is None or not stream.mix.file:
        return stream
    weights = np.frombuffer((folder / Path(stream.mix.file).name).read_bytes())
    return replace(stream, mix=replace(stream.mix, weights=tuple(weights.tolist()), file=""))
