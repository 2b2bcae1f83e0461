"""Buckets on loan to a consumer, whose batches are views of them.

A loan lasts while any view, or any tensor made from one, is alive. A batch must stay its receiver's own, so before a
fork and when the consumer detaches, each bucket still on loan becomes a private copy at the same address.
"""

import os
import threading
import weakref

from dataprovider.array_types import Bytes
from dataprovider.memory.buckets import Buckets
from dataprovider.memory.mapping import Mapping

_lock = threading.RLock()  # held across a fork, so that no loan starts in between
_everyone: "weakref.WeakSet[Loans]" = weakref.WeakSet()


class Loans:
    """The buckets that one connection has borrowed, each for as long as any view of it lives."""

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._loans: dict[int, tuple[weakref.ref[Bytes], Mapping]] = {}
        with _lock:
            _everyone.add(self)

    def borrow(self, bucket: int, size: int) -> Bytes:
        with _lock:
            mapping = self._buckets.map(bucket, size)
            memory = mapping.array()
            self._loans[bucket] = weakref.ref(memory), mapping
            return memory

    def in_use(self) -> list[int]:
        """The buckets that are still in use."""
        with _lock:
            self._loans = {bucket: loan for bucket, loan in self._loans.items() if loan[0]() is not None}
            return list(self._loans)

    def settle(self) -> None:
        """End every loan, keeping a private copy of what is in use."""
        with _lock:
            for bucket in self.in_use():
                self._buckets.forget(bucket)
                self._loans[bucket][1].make_private(self._buckets.fd)
                del self._loans[bucket]


def _before_fork() -> None:
    _lock.acquire()
    for loans in list(_everyone):
        loans.settle()


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
