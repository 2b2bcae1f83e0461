"""The bytes of remote files that one process has asked for, or has at hand."""

import time
from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from dataprovider.comm.messages import Traffic
from dataprovider.files.stamps import Stamp
from dataprovider.sizes import KIB, MIB

if TYPE_CHECKING:
    from dataprovider.files.remote.client import Client

T = TypeVar("T")
Range = tuple[int, int]
"""A start and a stop."""

# The bounds on a process's memory: for what is fetched and not read yet, what was read for this
# task, and what is kept.
_AHEAD_BYTES, _USED_BYTES, _KEPT_BYTES = 32 * MIB, 32 * MIB, 64 * MIB
_PIECE_OVERHEAD = KIB
_REQUEST_BYTES = MIB  # a longer range is fetched over several connections
# a gap is fetched along if it is so small, or this share of the range after it
_FREE_GAP, _GAP_SHARE = 2 * KIB, 1 / 8
# What nobody has announced comes in pages. They grow while that goes on, since each one costs a
# round trip.
_FIRST_PAGE, _LARGEST_PAGE, _MISSES_FOR_A_DOUBLING = 4 * KIB, 256 * KIB, 8
_MAX_ROUNDS = 24
_start_of = attrgetter("start")


class NotYet(Exception):
    """Within `prepare`: these bytes are on their way."""


@dataclass(eq=False)
class RemoteFile:
    """One version of a file, and the pieces of it. Those in one list do not overlap."""

    client: "Client"
    stamp: Stamp
    passing: "list[_Piece]" = field(default_factory=list)  # for the task at hand
    kept: "list[_Piece]" = field(default_factory=list)  # metadata, and what many blocks draw on
    n_misses: int = 0

    def piece_at(self, offset: int) -> "_Piece | None":
        for pieces in (self.passing, self.kept):
            if (index := bisect_right(pieces, offset, key=_start_of)) and offset < pieces[
                index - 1
            ].stop:
                return pieces[index - 1]
        return None


@dataclass(eq=False, slots=True)
class _Piece:
    file: RemoteFile
    start: int
    stop: int
    keep: bool
    request: "Future[bytes] | None" = None
    data: memoryview | None = None  # once it has been read


class _Queue(OrderedDict[_Piece, None]):
    """Pieces, oldest first, and the memory that they take."""

    nbytes = 0

    def add(self, piece: _Piece) -> None:
        self[piece] = None
        self.nbytes += piece.stop - piece.start + _PIECE_OVERHEAD

    def remove(self, piece: _Piece) -> None:
        if self.pop(piece, False) is None:
            self.nbytes -= piece.stop - piece.start + _PIECE_OVERHEAD


class Fetched:
    """Whoever knows what will be read announces it with `want`, so that it is fetched together, and
    early.

    That is only ever a matter of speed: `read` fetches whatever it lacks. It is for one thread.
    """

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._planned, self._ahead, self._used, self._kept = _Queue(), _Queue(), _Queue(), _Queue()
        self._missed_in: set[RemoteFile] = set()
        # Within `prepare`:
        self._wanted: dict[tuple[RemoteFile, bool], list[Range]] | None = None
        self._missing: list[tuple[RemoteFile, Range]] = []
        self._unanswered: list[Future[Any]] = []

    def want(self, file: RemoteFile, ranges: Iterable[Range], *, keep: bool = False) -> None:
        if self._wanted is not None:
            self._wanted.setdefault((file, keep), []).extend(ranges)
            return
        inside = (
            (start, min(stop, file.stamp.size))
            for start, stop in ranges
            if 0 <= start < file.stamp.size
        )
        runs = [run for run in joined(sorted(inside), lambda _: 0) if not self._has(file, *run)]
        on_disk = file.client.on_disk(file.stamp, runs) if len(runs) > 1 else [False] * len(runs)
        distant = [run for run, is_near in zip(runs, on_disk, strict=True) if not is_near]
        near = [run for run, is_near in zip(runs, on_disk, strict=True) if is_near]
        for start, stop in sorted(
            [*near, *joined(distant, lambda size: max(_FREE_GAP, size * _GAP_SHARE))]
        ):
            self._plan(file, start, stop, keep)
        self._go_on()

    def read(self, file: RemoteFile, start: int, stop: int) -> memoryview:
        """Fewer bytes only at the end of the file."""
        piece = file.piece_at(start)
        if piece and piece.data is not None and stop <= piece.stop and not piece.keep:
            return piece.data[start - piece.start : stop - piece.start]
        views = list(self.views(file, start, stop))
        return views[0] if len(views) == 1 else memoryview(b"".join(views))

    def views(self, file: RemoteFile, start: int, stop: int) -> Iterator[memoryview]:
        """Likewise, piece by piece."""
        stop = min(stop, file.stamp.size)
        if self._wanted is not None and not self._has(file, start, stop, arrived=True):
            self._missing.append((file, (start, stop)))
            raise NotYet
        while start < stop:
            piece = file.piece_at(start) or self._plan_unannounced(file, start, stop)
            yield self._data_of(piece)[start - piece.start : stop - piece.start]
            start = piece.stop

    def prepare(self, jobs: Sequence[Callable[[], object]]) -> None:
        """Run jobs that find out what to `want`, and must read to do so.

        Their round trips are made together.

        A job that lacks bytes ends there, and starts again once all jobs have theirs. Its errors
        are passed over.
        """
        if self._wanted is not None:
            if self._unfinished(jobs):
                raise NotYet
            return
        for _ in range(_MAX_ROUNDS):
            wanted: dict[tuple[RemoteFile, bool], list[Range]] = {}
            self._wanted, self._missing = wanted, []
            self._unanswered = []
            try:
                jobs = self._unfinished(jobs)
            finally:
                self._wanted = None
            for (file, keep), ranges in wanted.items():
                self.want(file, ranges, keep=keep)
            if not jobs or not self._await_missing():
                return

    def _unfinished(self, jobs: Sequence[Callable[[], object]]) -> list[Callable[[], object]]:
        """HDF5 may turn `NotYet` into any other error, or into none."""
        unfinished = []
        for job in jobs:
            n_lacking = len(self._missing) + len(self._unanswered)
            with suppress(Exception):
                job()
            if len(self._missing) + len(self._unanswered) > n_lacking:
                unfinished.append(job)
        return unfinished

    def _await_missing(self) -> bool:
        missing = list(dict.fromkeys(self._missing))
        for file, (start, stop) in missing:
            if not self._has(file, start, stop):
                self._plan(
                    file, start, min(file.stamp.size, max(stop, start + _FIRST_PAGE)), keep=True
                )
        self._go_on()
        started = time.perf_counter()
        wait(self._unanswered)
        self._traffic.seconds += time.perf_counter() - started
        try:
            return all(all(self.views(file, *own)) for file, own in missing)
        except Exception:  # the read that needs them says why
            return False

    def release(self) -> None:
        """A task is over."""
        for piece in [*self._planned, *self._ahead, *self._used]:
            if (
                piece.keep
                and piece.request
                and piece.request.done()
                and not piece.request.exception()
            ):
                self._data_of(piece)
            else:
                self._drop(piece)
        while self._missed_in:
            self._missed_in.pop().n_misses = 0

    def result_of(self, request: "Future[T]") -> T:
        """Like `wait`, but a job within `prepare` ends here, and starts again once the answer is
        there.
        """
        if self._wanted is not None and not request.done():
            self._unanswered.append(request)
            raise NotYet
        return self.wait(request)

    def wait(self, request: "Future[T]") -> T:
        started = time.perf_counter()
        try:
            return request.result()
        finally:
            self._traffic.seconds += time.perf_counter() - started

    def _has(self, file: RemoteFile, start: int, stop: int, arrived: bool = False) -> bool:
        while start < stop:
            if (piece := file.piece_at(start)) is None or (
                arrived and not (piece.request and piece.request.done())
            ):
                return False
            start = piece.stop
        return True

    def _plan_unannounced(self, file: RemoteFile, start: int, stop: int) -> _Piece:
        if stop - start > _LARGEST_PAGE:
            self._plan(file, start, stop, keep=False)
        else:
            page = min(
                _LARGEST_PAGE, _FIRST_PAGE << min(16, file.n_misses // _MISSES_FOR_A_DOUBLING)
            )
            self._plan(file, start, min(file.stamp.size, max(stop, start + page)), keep=True)
            file.n_misses += 1
            self._missed_in.add(file)
        self._go_on()
        piece = file.piece_at(start)
        assert piece
        return piece

    def _plan(self, file: RemoteFile, start: int, stop: int, keep: bool) -> None:
        pieces = file.kept if keep else file.passing
        while start < stop:
            index = bisect_right(pieces, start, key=_start_of)
            if index and start < pieces[index - 1].stop:
                start = pieces[index - 1].stop
                continue
            room = (min(stop, pieces[index].start) if index < len(pieces) else stop) - start
            piece = _Piece(file, start, start + room // max(1, room // _REQUEST_BYTES), keep)
            insort(pieces, piece, key=_start_of)
            self._planned.add(piece)
            start = piece.stop

    def _go_on(self) -> None:
        while self._planned and self._ahead.nbytes < _AHEAD_BYTES:
            self._request(next(iter(self._planned)))

    def _request(self, piece: _Piece) -> "Future[bytes]":
        piece.request = piece.file.client.read(piece.file.stamp, piece.start, piece.stop)
        self._planned.remove(piece)
        self._ahead.add(piece)
        return piece.request

    def _data_of(self, piece: _Piece) -> memoryview:
        queue, most = (self._kept, _KEPT_BYTES) if piece.keep else (self._used, _USED_BYTES)
        if piece.data is not None:
            queue.move_to_end(piece)
            return piece.data
        try:
            piece.data = memoryview(self.wait(piece.request or self._request(piece)))
        except Exception:
            self._drop(piece)
            raise
        self._ahead.remove(piece)
        while queue.nbytes > most:
            self._drop(next(iter(queue)))
        queue.add(piece)
        self._go_on()
        return piece.data

    def _drop(self, piece: _Piece) -> None:
        if piece.request:
            piece.request.cancel()
        for queue in (self._planned, self._ahead, self._used, self._kept):
            queue.remove(piece)
        pieces = piece.file.kept if piece.keep else piece.file.passing
        if (index := bisect_right(pieces, piece.start, key=_start_of)) and pieces[
            index - 1
        ] is piece:
            del pieces[index - 1]


def joined(ranges: Iterable[Range], widest_gap: Callable[[int], float]) -> list[Range]:
    """The ranges must ascend. `widest_gap` takes the size of the range after the gap."""
    runs: list[Range] = []
    for start, stop in ranges:
        if runs and start - runs[-1][1] <= widest_gap(stop - start):
            runs[-1] = runs[-1][0], max(stop, runs[-1][1])
        elif start < stop:
            runs.append((start, stop))
    return runs
