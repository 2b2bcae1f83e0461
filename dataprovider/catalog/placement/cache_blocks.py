"""All blocks of the cache: their numbers, their sizes, and where each array lies in them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dataprovider.array_types import Rows
from dataprovider.catalog.placement.bundles import Bundle, Stretches
from dataprovider.catalog.placement.joins import JoinedField
from dataprovider.plan.permutation import join
from dataprovider.plan.ranges import Locator, edges_of, expand, split_by
from dataprovider.samples.like_parts import LikeParts, Samples
from dataprovider.samples.partition import Boxes
from dataprovider.samples.varying import TABLE_NUMBER, table_row_bytes

MARKS = "marks of the rows on demand"
"""The last array of a block that has any on demand: for each row, 1 once it is there."""


class Groups:
    """The sets of like parts, and the one that each sample is in.

    Args:
        groups: Those of the fixed parts, followed by those of the tables that they join.
        part_rows: Likewise, the samples of each part.
        n_samples: Of the fixed parts alone.
    """

    def __init__(self, groups: Sequence[LikeParts], part_rows: Rows, n_samples: int) -> None:
        self.all = groups
        self.part_of = Locator(edges_of(part_rows))
        self.n_samples = n_samples
        self.group_of_part = np.zeros(len(part_rows), np.int64)
        for number, group in enumerate(groups):
            self.group_of_part[group.part_numbers] = number

    def split(self, firsts: Rows, lasts: Rows) -> Iterator[tuple[int, Rows, Stretches]]:
        """Yield each group that some stretches are in, their places among those, and themselves."""
        if not len(firsts):
            return
        by_group = [(0, np.arange(len(firsts)))]
        if len(self.all) > 1:
            by_group = split_by(self.group_of_part[self.part_of(firsts)], len(self.all))
        for number, places in by_group:
            members = self.all[number].member_of(firsts[places])
            yield number, places, Stretches(members, firsts[places], lasts[places])


class Room(NamedTuple):
    """Where a bundle's arrays lie in some of its blocks. The last three are (blocks, arrays)."""

    boxes: Boxes
    starts: Rows  # in the cache
    nbytes: Rows
    row_bytes: Rows  # For a varying array, those of an entry in its table.


class _ValueTotals:
    """The bytes of a varying array before some of its rows, as the scan has noted them."""

    def __init__(self, like_parts: LikeParts, name: str) -> None:
        encoded = [
            part.field_sizes.get(name) or (part.storage.sizes[name] if part.storage else b"")
            for part in like_parts.parts
        ]
        rows, self._totals = np.frombuffer(b"".join(encoded), np.int64).reshape(-1, 2).T
        members = np.cumsum(rows == 0) - 1
        # The last row of a member and the first of the next are kept apart by one.
        self._firsts = like_parts.numbering(like_parts.layout.arrays[name]).firsts[:, 0]
        self._rows = self._firsts[members] + members + rows

    def at_most(self, members: Rows, starts: Rows, stops: Rows) -> Rows:
        """Return the bytes of some ranges of rows, rounded up to the nearest noted rows."""
        before = self._rows.searchsorted(starts + members, "right") - 1
        after = self._rows.searchsorted(stops + members)
        nbytes: Rows = self._totals[after] - self._totals[before]
        return nbytes


class BundleBlocks:
    """The blocks of one bundle. They are numbered from `first` on."""

    def __init__(self, bundle: Bundle, first: int) -> None:
        self.bundle = bundle
        self.first = first
        self.names = list(bundle.arrays)
        row_bytes = []  # Those of rows that differ by part are filled in for each block.
        for array in bundle.arrays.values():
            if array.rows in ("varying", "located"):
                row_bytes.append(table_row_bytes(array))
            else:
                row_bytes.append(0 if array.rows == "by part" else array.nbytes)
        if bundle.on_demand:
            self.names.append(MARKS)
            row_bytes.append(1)
        self.row_bytes = np.array(row_bytes)
        self._totals = {
            name: _ValueTotals(bundle.like_parts, name)
            for name, array in bundle.arrays.items()
            if array.rows == "varying"
        }

    def sizes(self) -> Rows:
        """Return the bytes of every block."""
        boxes = self.bundle.partition.describe(np.arange(len(self.bundle.partition)))
        sizes: Rows = boxes.lengths.prod(axis=1) * self.row_bytes.sum()
        for _, nbytes in self._uneven_bytes(boxes):
            sizes += nbytes
        return np.maximum(sizes, 1)  # A flat array may be empty.

    def room(self, blocks: Rows, addresses: Rows) -> Room:
        """Return where the arrays are, in blocks that lie at `addresses` of the cache."""
        boxes = self.bundle.partition.describe(blocks - self.first)
        row_bytes = np.tile(self.row_bytes, (len(blocks), 1))
        nbytes = row_bytes * boxes.lengths.prod(axis=1)[:, None]
        for place, more in self._uneven_bytes(boxes):
            nbytes[:, place] += more
            if self.bundle.arrays[self.names[place]].rows == "by part":
                row_bytes[:, place] = more // boxes.lengths[:, 0]
        starts = addresses[:, None] + nbytes.cumsum(axis=1) - nbytes
        return Room(boxes, starts, nbytes, row_bytes)

    def _uneven_bytes(self, boxes: Boxes) -> Iterator[tuple[int, Rows]]:
        """Yield the place of each array whose rows differ in size, and its bytes in each box."""
        starts = boxes.corners[:, 0]
        n_rows = boxes.lengths[:, 0]
        for place, (name, array) in enumerate(self.bundle.arrays.items()):
            if array.rows == "by part":
                yield place, n_rows * self.bundle.like_parts.row_bytes(name)[boxes.members]
            elif array.rows == "varying":
                value_bytes = self._totals[name].at_most(boxes.members, starts, starts + n_rows)
                yield place, value_bytes + TABLE_NUMBER.itemsize


class CacheBlocks:
    """The blocks of all bundles, in one series.

    Args:
        bundles: For each group.
        joined_fields: For each group of fixed parts, the joins that are gathered from the cache.
    """

    def __init__(
        self,
        groups: Groups,
        bundles: Sequence[Sequence[Bundle]],
        joined_fields: Sequence[Sequence[JoinedField]],
    ) -> None:
        self.groups = groups
        self._joined_fields = joined_fields
        self.joins = list({field.output: None for fields in joined_fields for field in fields})
        """The names of those joins."""
        self.of_group: list[list[BundleBlocks]] = []
        n_blocks = 0
        for group_bundles in bundles:
            self.of_group.append([])
            for bundle in group_bundles:
                self.of_group[-1].append(BundleBlocks(bundle, n_blocks))
                n_blocks += len(bundle.partition)
        self.bundles = [blocks for group_blocks in self.of_group for blocks in group_blocks]
        self._firsts = np.array([blocks.first for blocks in self.bundles], np.int64)
        self.is_scattered = bool(self.joins) or any(blocks.bundle.cuts for blocks in self.bundles)
        """Whether neighbouring samples may need blocks that lie anywhere."""
        self.sizes = join([blocks.sizes() for blocks in self.bundles])
        """The bytes of each block."""

    def by_bundle(self, blocks: Rows) -> list[tuple[BundleBlocks, Rows]]:
        """Return each bundle that some blocks are of, and their places among those."""
        if not len(blocks):
            return []
        if len(self.bundles) == 1:
            return [(self.bundles[0], np.arange(len(blocks)))]
        numbers = self._firsts.searchsorted(blocks, "right") - 1
        by_number = split_by(numbers, len(self.bundles))
        return [(self.bundles[number], places) for number, places in by_number]

    def needed_by(self, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
        """Return the blocks that some stretches of samples need, and the stretch that each is for.

        A block may come several times. The samples of a live source need none.
        """
        needs = [self.needed_for(output, starts, stops) for output in (None, *self.joins)]
        if len(needs) == 1:
            return needs[0]
        return join([blocks for blocks, _ in needs]), join([owners for _, owners in needs])

    def needed_for(self, output: str | None, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
        """Like `needed_by`, for one join, or with None for the samples' own stored rows."""
        fixed = np.flatnonzero(starts < self.groups.n_samples)
        if output is None:
            blocks, owners = self._holding(starts[fixed], stops[fixed] - 1)
            return blocks, fixed[owners]

        targets = []
        owners_of_targets = []
        for number, places, stretches in self.groups.split(starts[fixed], stops[fixed] - 1):
            for field in self._joined_fields[number]:
                if field.output == output:
                    counts = stretches.lasts + 1 - stretches.firsts
                    samples = Samples(self.groups.all[number], expand(stretches.firsts, counts))
                    of_samples = field.targets_of(samples)
                    targets.append(of_samples[of_samples >= 0])
                    owners_of_targets.append(fixed[places].repeat(counts)[of_samples >= 0])
        all_targets = join(targets)
        blocks, owners = self._holding(all_targets, all_targets)
        return blocks, join(owners_of_targets)[owners]

    def _holding(self, firsts: Rows, lasts: Rows) -> tuple[Rows, Rows]:
        """Return the blocks with the stored rows of some stretches, and the stretch of each."""
        blocks = []
        owners = []
        for number, places, stretches in self.groups.split(firsts, lasts):
            for bundle_blocks in self.of_group[number]:
                needed, stretch_of_block = bundle_blocks.bundle.blocks_for(stretches)
                blocks.append(bundle_blocks.first + needed)
                owners.append(places[stretch_of_block])
        return join(blocks), join(owners)
