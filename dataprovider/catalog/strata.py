"""`stratify=True`: a split that gives each class its share of rows, files or values.

As for any split, a row that changed sides between two releases would leak. So the keys and the
arithmetic here must stay as they are, and tests pin their results.
"""

from collections.abc import Sequence

import numpy as np

from dataprovider.array_types import Array, Mask, Rows
from dataprovider.plan.permutation import derive
from dataprovider.plan.ranges import edges_of
from dataprovider.samples.class_names import look_of, whole_number
from dataprovider.samples.labels import ClassName, NoClass
from dataprovider.samples.part import Part
from dataprovider.samples.split import Share

_UNLABELLED = 0


class Strata:
    """The classes of some parts, numbered in a way that no option of a provider changes.

    Filters and `class_index_map` have no say, since training and validation may differ in those.
    Rows without a class have the number 0.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        spellings = {""}
        for part in parts:
            if part.labels:
                spellings.update(map(_spelling, (part.stored_labels or part.labels).names))
        self._spellings = sorted(spellings)
        self._number_of = {spelling: number for number, spelling in enumerate(self._spellings)}

    def of_positions(self, part: Part) -> Array:
        """Return the class of each stored row, or on a grid of each position that has a label."""
        labels = part.stored_labels or part.labels
        assert labels
        numbers = [self._number_of[_spelling(name)] for name in labels.names]
        by_code = np.array(numbers, np.min_scalar_type(len(self._spellings)))
        if labels.codes is None:
            return by_code[:1].repeat(part.n_stored_rows)
        classes: Array = by_code[labels.codes]
        if part.grid:
            return part.grid.as_positions(classes)
        return classes

    def most_frequent(self, owners: Rows, classes: Array, n_owners: int) -> Rows:
        """Return the class of each file or value, given the owner and the class of each row.

        A tie goes to the first class. Rows without a class count only if there are no others.
        """
        n_classes = len(self._spellings)
        pairs, counts = np.unique(owners.astype(np.int64) * n_classes + classes, return_counts=True)
        pair_owners, pair_classes = np.divmod(pairs, n_classes)
        counts[pair_classes == _UNLABELLED] = 0
        best_first = np.lexsort((pair_classes, -counts, pair_owners))
        present, firsts = np.unique(pair_owners[best_first], return_index=True)
        result = np.full(n_owners, _UNLABELLED)
        result[present] = pair_classes[best_first[firsts]]
        return result

    def split(self, classes: Array, tickets: Array, shares: Sequence[Share]) -> Mask:
        """Return which things are inside. Those of each class line up in the order of `tickets`."""
        counts = np.bincount(classes, minlength=len(self._spellings))
        # Each class rounds in a way of its own. Otherwise, all classes of two rows would go to the
        # same two of five folds.
        roundings = np.array([derive("stratify", name) >> 44 for name in self._spellings])
        roundings = (roundings + 0.5) / 2.0**20
        firsts = edges_of(counts)[:-1]

        changes = np.zeros(len(classes) + 1, np.int8)
        for start, stop in shares:
            np.add.at(changes, firsts + (start * counts + roundings).astype(np.int64), 1)
            np.add.at(changes, firsts + (stop * counts + roundings).astype(np.int64), -1)
        is_inside = np.empty(len(classes), bool)
        is_inside[np.lexsort((tickets, classes))] = changes[:-1].cumsum(dtype=np.int8) > 0
        return is_inside


def _spelling(name: ClassName | NoClass) -> str:
    if isinstance(name, NoClass):
        return ""
    number = whole_number(name)
    return look_of(name if number is None else number)
