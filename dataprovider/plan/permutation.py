"""Keyed permutations that can be entered at any position.

Only integer arithmetic is used: NumPy's `Generator` methods may change their output between
versions.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from dataprovider import kernels
from dataprovider.array_types import Rows

# Up to this size a permutation is a sort of random numbers, which is exactly uniform. A Feistel
# network over so few values would need many more rounds.
_SORTED_UP_TO = 4096
# Four rounds are not enough: they fail the statistical tests of the order.
_DOUBLE_ROUNDS = 3


def derive(*words: int | str) -> int:
    """A 64-bit key that is independent of the key of any other words."""
    text = "/".join(str(word) for word in words)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def hashes(key: int, start: int, count: int) -> NDArray[np.uint64]:
    """Outputs `start` to `start + count` of SplitMix64.

    They are all different, so sorting them has no ties.
    """
    x = np.arange(count, dtype=np.uint64) + np.uint64(start % (1 << 64))
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(key)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def shuffles(key: int, size: int, first: int = 0, count: int = 1) -> Rows:
    """Numbers `first` to `first + count` of an endless series of permutations of `range(size)`, one
    in each row.
    """
    return np.argsort(hashes(key, first * size, count * size).reshape(count, size), axis=1)


class Feistel:
    """A permutation of `range(size)`, in memory that grows with the square root of the size.

    It is a Feistel network whose round functions are tables. `kernels.permute` runs it.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        n_lows = 1 << (size.bit_length() // 2)
        n_highs = -(-size // n_lows)
        noise = hashes(key, 0, _DOUBLE_ROUNDS * (n_lows + n_highs)) >> np.uint64(1)
        signed_noise = noise.astype(np.int64).reshape(_DOUBLE_ROUNDS, -1)
        self._tables = np.zeros((_DOUBLE_ROUNDS, 2, 2 * n_lows), np.int64)
        self._tables[:, 0, :n_highs] = signed_noise[:, :n_highs] % n_lows
        self._tables[:, 1, :n_lows] = signed_noise[:, n_highs:] % n_highs

    def __call__(self, positions: Rows) -> Rows:
        positions = np.ascontiguousarray(positions, np.int64)
        values = np.empty_like(positions)
        kernels.permute(self._tables, self._size, positions, values)
        return values


class Cycle:
    """Permutations of `range(size)`, one after another without end: new ones, or with `repeat` the
    same one.
    """

    def __init__(self, size: int, key: int, *, repeat: bool = False) -> None:
        self._size, self._key, self._repeat = size, key, repeat
        self._latest: tuple[int, Feistel] | None = None

    def take(self, start: int, count: int, step: int = 1) -> Rows:
        """The values at `count` positions, `step` apart."""
        size = self._size
        if size <= _SORTED_UP_TO:
            first, offset = divmod(start, size)
            positions = np.arange(offset, offset + count * step, step)
            if self._repeat:
                return shuffles(self._key, size).take(positions % size)
            return shuffles(self._key, size, first, int(positions[-1]) // size + 1).take(positions)
        pieces = []
        while count:
            number, offset = divmod(start, size)
            positions = np.arange(offset, min(size, offset + count * step), step)
            pieces.append(self._permutation(0 if self._repeat else number)(positions))
            start, count = start + len(positions) * step, count - len(positions)
        return join(pieces)

    def first_at(self, positions: Rows) -> Rows:
        """The values of the first permutation at any of its positions."""
        if self._size <= _SORTED_UP_TO:
            return shuffles(self._key, self._size).take(positions)
        return self._permutation(0)(positions)

    def _permutation(self, number: int) -> Feistel:
        if self._latest is None or self._latest[0] != number:
            self._latest = number, Feistel(self._size, derive(self._key, number))
        return self._latest[1]


def join(pieces: list[Rows]) -> Rows:
    """Concatenate, without a copy if there is one piece."""
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces) if pieces else np.empty(0, np.int64)
