"""Finds the bad rows of a batch that has failed, and makes a batch of the others.

No search starts before a batch fails. What is found depends on that batch alone, so it is the same
in any reader or Ray actor. The consumer counts the rows of an epoch: see `generator/tally.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from dataprovider.array_types import Array, Rows
from dataprovider.catalog.contents import Contents
from dataprovider.catalog.schema import BatchField
from dataprovider.comm.left_out import LeftOut
from dataprovider.comm.messages import Failure
from dataprovider.errors import DataProviderError, add_sentence
from dataprovider.plan.state import BadRow
from dataprovider.reading.process import Process
from dataprovider.reading.selection import select_rows
from dataprovider.samples.faults import fault_of, in_one_line, is_fault_of_rows
from dataprovider.seeding import globals_state, set_globals

_NAME_OF_OPTION = "max_bad_rows lets a provider leave out the rows that fail, and go on."


class Description(NamedTuple):
    """What a search must know of a batch: its fields, and where its rows come from."""

    fields: Sequence[BatchField]
    file_index: Rows  # (rows, 1 + sample axes)
    files: dict[int, str]  # those that it mentions

    @classmethod
    def of(cls, contents: Contents, rows: Rows) -> Self:
        file_index = np.empty((len(rows), 1 + contents.n_sample_axes), np.int64)
        contents.file_index(rows, file_index)
        numbers = set(file_index[:, 0].tolist())
        files = {number: contents.files[number] for number in numbers}
        return cls(contents.fields, file_index, files)

    def bad_row(self, place: int, error: DataProviderError) -> BadRow:
        number, *starts = self.file_index[place].tolist()
        row = starts[0] if len(starts) == 1 else tuple(starts)
        # A name with bytes that are no UTF-8 could go into neither a note nor a saved state.
        file = self.files[number].encode(errors="backslashreplace").decode()
        return BadRow(file, row, in_one_line(error))


@dataclass
class BadRowSearch:
    """Gathers the bad rows of one batch: those that cannot be read, and then those that raise.

    Where leaving rows out is no cure, each method raises the error of the whole batch.

    Args:
        limit: The option `max_bad_rows`. No consumer could take a batch with more.
    """

    limit: int
    left_out: LeftOut | None = None

    def readable_rows(
        self,
        error: DataProviderError,
        contents: Contents,
        rows: Rows,
        read: Callable[[Rows], object],
    ) -> Rows:
        """Return the rows that can be read, of a batch whose `read` has raised `error`."""
        self.refuse_hopeless(error)

        def failing_rows(places: Rows) -> Iterator[tuple[int, DataProviderError]]:
            # Rows that can be read together can be read alone, so halving spares most of the reads.
            for half in np.array_split(places, min(2, len(places))):
                error_of_half = fault_of(partial(read, rows[half]))
                if error_of_half and len(half) == 1:
                    yield int(half[0]), error_of_half
                elif error_of_half:
                    yield from failing_rows(half)

        description = Description.of(contents, rows)
        return rows[self._good_places(error, description, failing_rows(np.arange(len(rows))))]

    def process(
        self,
        process: Process,
        batch: dict[str, Any],
        batch_id: tuple[int, int, int],
        once_more: Callable[[], tuple[dict[str, Any], Description]],
    ) -> dict[str, Array]:
        """Process a batch. If that raises, process the rows on which it does not raise alone.

        Args:
            batch_id: The key, epoch and number that `process` takes.
            once_more: Returns the batch and sets the global generators, both as they are now. The
                function may write to its batch before it raises.
        """
        try:
            return process(batch, *batch_id)
        except DataProviderError as raised:
            error = raised
        self.refuse_hopeless(error)
        batch, description = once_more()
        generators = globals_state()

        def fresh_rows(places: Rows) -> dict[str, Any]:
            set_globals(generators)
            return select_rows(batch, description.fields, places)

        def failing_rows() -> Iterator[tuple[int, DataProviderError]]:
            # A function may raise on a row alone and not among others, so each row is tried.
            for place in range(len(description.file_index)):
                row = fresh_rows(np.array([place]))
                error_of_row = fault_of(partial(process.run, row, *batch_id))
                if error_of_row:
                    yield place, error_of_row

        good_places = self._good_places(error, description, failing_rows())
        return process(fresh_rows(good_places), *batch_id)

    def refuse_hopeless(self, error: DataProviderError) -> None:
        """Raise a batch's error, unless a search may get past it."""
        if not is_fault_of_rows(error):
            raise error
        if not self.limit:
            raise add_sentence(error, _NAME_OF_OPTION)

    def _good_places(
        self,
        error: DataProviderError,
        description: Description,
        failing_rows: Iterator[tuple[int, DataProviderError]],
    ) -> Rows:
        """Note the failing rows as left out, and return the places of the others."""
        if self.left_out is None:
            self.left_out = LeftOut([], Failure.of(error).clipped())
        bad_rows = self.left_out.rows
        is_good = np.ones(len(description.file_index), bool)
        for place, error_of_row in failing_rows:
            is_good[place] = False
            bad_rows.append(description.bad_row(place, error_of_row))
            if len(bad_rows) > self.limit:
                raise add_sentence(
                    error, f"This batch alone has more bad rows than max_bad_rows={self.limit}."
                )
        if is_good.all():
            raise add_sentence(error, "No row fails alone, so max_bad_rows can leave none out.")
        if not is_good.any():
            raise add_sentence(
                error, "Each row of this batch fails alone, and max_bad_rows leaves no batch empty."
            )
        return np.flatnonzero(is_good)
