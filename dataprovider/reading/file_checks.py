"""Makes sure that no row is delivered from a file that has changed."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from dataprovider.files import stamps
from dataprovider.files.remote.network import Network
from dataprovider.files.stamps import Stamp
from dataprovider.samples.like_parts import Samples
from dataprovider.samples.part import Part

# Checking this many sets of files is quicker than finding out which of them a read has touched.
_FEW = 8


class FileChecks:
    """Notes the files whose maps a read touches, and looks at each of them once when it is over."""

    def __init__(self, parts: Sequence[Part], network: Network | None) -> None:
        self._network = network
        sets = list(map(attrgetter("stamps"), parts))  # equal ones are one object
        _, firsts, self._set_of_part = np.unique(
            list(map(id, sets)), return_index=True, return_inverse=True
        )
        self._sets: list[tuple[Stamp, ...]] = [sets[at] for at in firsts.tolist()]
        self._due: set[int] = set()
        self._turn = 0

    def mapped(self, samples: Samples) -> None:
        self._due.update(self._sets_of(samples))

    def cached(self) -> None:
        """Report a change to the files behind cached rows, checking a few at a time.

        The cached rows themselves stay right, whatever happens to their file.
        """
        self._due.update((self._turn + step) % len(self._sets) for step in range(_FEW))
        self._turn += _FEW

    def confirm(self) -> None:
        due = self._due
        self._due = set()
        self._check(sorted(due))
        if self._network:
            self._network.watch()

    def check_now(self, samples: Samples) -> None:
        self._check(self._sets_of(samples))

    def _sets_of(self, samples: Samples) -> Sequence[int]:
        if len(self._sets) <= _FEW:
            return range(len(self._sets))
        parts = samples.like_parts.part_numbers.take(samples.members)
        touched: list[int] = np.flatnonzero(np.bincount(self._set_of_part.take(parts))).tolist()
        return touched

    def _check(self, numbers: Sequence[int]) -> None:
        stamps.check({stamp: None for number in numbers for stamp in self._sets[number]})
