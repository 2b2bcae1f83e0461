"""Refuse samples with rows that were never written, unless a split or filter drops them."""

from collections.abc import Iterator, Sequence

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.errors import DataError, combined
from dataprovider.plan.ranges import Runs
from dataprovider.samples.part import Part
from dataprovider.samples.regions import Region
from dataprovider.samples.stand_ins import Unwritten

_SAMPLES_AT_A_TIME = 1 << 16


def refuse_unwritten(
    parts: Sequence[Part], first_rows: Rows, samples: Sequence[Runs | Rows]
) -> None:
    """Raise an error that names each dataset of which a sample needs such a row.

    Args:
        first_rows: The number of each part's first row among all rows.
        samples: Ascending numbers of the rows that are delivered, in one or more lists.
    """
    if not any(part.unwritten for part in parts):
        return
    all_samples = samples[0] if len(samples) == 1 else _merged(samples)
    errors = []
    for number, part in enumerate(parts):
        for unwritten in part.unwritten:
            starts = _in_part(unwritten).reached_from(unwritten.reaches, part.segments)
            if _has_sample_in(starts, part, int(first_rows[number]), all_samples):
                errors.append(_error(unwritten))
    if errors:
        raise combined(errors)


def _merged(samples: Sequence[Runs | Rows]) -> Runs | Rows:
    """The lists of all classes are of one kind."""
    runs = [listed for listed in samples if isinstance(listed, Runs)]
    if not runs:
        return np.sort(np.concatenate([np.empty(0, np.int64), *map(np.asarray, samples)]))
    starts = np.concatenate([listed.starts for listed in runs])
    lengths = np.concatenate([listed.lengths for listed in runs])
    order = np.argsort(starts)
    return Runs(starts[order], lengths[order])


def _in_part(unwritten: Unwritten) -> Region:
    """Return the unwritten rows as the part counts them, which may be a series of files."""
    if unwritten.n_rows is None:
        return unwritten.rows
    nothing = Region.uniform(False, len(unwritten.rows.cuts))
    starts = [unwritten.first_row - 1, unwritten.first_row, unwritten.first_row + unwritten.n_rows]
    return Region.end_to_end([nothing, unwritten.rows, nothing], starts)


def _has_sample_in(starts: Region, part: Part, first_row: int, samples: Runs | Rows) -> bool:
    if part.grid is None:
        places = samples.searchsorted(first_row + starts.stretches(part.n_rows))
        return bool((places[:, 0] < places[:, 1]).any())
    for low, high in starts.stretches(part.grid.shape[0]).tolist():
        for numbers in _samples_among(first_row + part.grid.runs(low, high), samples):
            if starts.has(part.grid.starts(numbers - first_row)).any():
                return True
    return False


def _samples_among(runs: Rows, samples: Runs | Rows) -> Iterator[Rows]:
    """Yield the samples within some (runs, 2) starts and stops, a few at a time."""
    places = samples.searchsorted(runs)
    among = Runs(places[:, 0], places[:, 1] - places[:, 0])
    for start in range(0, len(among), _SAMPLES_AT_A_TIME):
        yield samples.take(
            among.take(np.arange(start, min(len(among), start + _SAMPLES_AT_A_TIME)))
        )


def _error(unwritten: Unwritten) -> DataError:
    if unwritten.rows.is_uniform:
        what = "was never written"
    else:
        first_row = unwritten.rows.stretches(np.iinfo(np.int64).max)[0, 0]
        what = f"has rows that were never written, from row {first_row:,} on"
    return DataError(
        f"{unwritten.where} {what}, and it sets no fill value, so HDF5 would make up zeros. Leave "
        "those rows out with filter_function, or say what stands in for them with "
        "Field(default=...)."
    )
