"""All that is known of the data when the provider starts. It never changes afterwards."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dataprovider.array_types import Mask
from dataprovider.catalog import clumping, sampling, schema, start_warnings
from dataprovider.catalog.class_indices import number_classes
from dataprovider.catalog.contents import Contents, Overlay
from dataprovider.catalog.part_table import PartTable
from dataprovider.catalog.placement.choice import place
from dataprovider.catalog.shared_rows import refuse_rows_in_two_classes
from dataprovider.comm.messages import Traffic
from dataprovider.errors import ConfigError, DataError, combined, some
from dataprovider.options import Options
from dataprovider.samplers import GroupSampler
from dataprovider.samples.part import Part
from dataprovider.sources.source import LiveSource, Source


@dataclass
class ScanResult:
    """The parts of all sources.

    Those of live sources come last, so that the others keep their row and block numbers.
    """

    parts: list[Part]
    source_of: list[int]  # the number of each part's source
    # the rows that are kept, by part
    filters: dict[int, Mask] = dataclasses.field(default_factory=dict)
    traffic: Traffic = dataclasses.field(default_factory=Traffic)
    sampler: Any = None


class Catalog:
    """The parts that never change, the classes, and the way to each field's bytes.

    What an epoch delivers is `contents(overlay)`. Without live sources, that is always `at_start`.

    Args:
        memory: The bytes that this provider may plan with.

    Attributes:
        live: The numbers of the live sources.
        row_bytes: The size of a row, by which the order cuts blocks and shuffle windows.
        extras: The names of the fields that a batch has beside those of the sources.
    """

    def __init__(
        self, sources: Sequence[Source], scan: ScanResult, options: Options, memory: int
    ) -> None:
        self.options = options
        self.classes = number_classes(sources, scan.parts, scan.filters, options)
        self.live = [
            number for number, source in enumerate(sources) if isinstance(source, LiveSource)
        ]
        self.seeded = any(source.seeded for source in sources)
        self.has_urls = any(source._has_urls for source in sources)
        self.longest_first = any(source.longest_first for source in sources)
        self.prefetches = any(type(source).prefetch is not Source.prefetch for source in sources)
        self.scan_traffic = scan.traffic

        with_rows = _parts_with_rows(sources, scan)
        self.row_bytes = max(1, *(_row_bytes(part) for _, part in with_rows))
        self.extras = _extras(options, sources, with_rows)
        if isinstance(scan.sampler, GroupSampler) and scan.sampler.by == "class":
            _require_classes("GroupSampler('class')", with_rows)
        # This must come before the table, which takes the labels away from the parts.
        label_warnings = list(start_warnings.of_missing_labels(scan.parts))

        n_fixed = len(scan.parts) - len(self.live)  # A live source is one part.
        fixed_parts = scan.parts[:n_fixed]
        live_parts = scan.parts[n_fixed:]
        self._weighted = options.class_weights is not None
        self.fixed = PartTable(
            sources,
            fixed_parts,
            scan.source_of[:n_fixed],
            self.classes,
            weighted=self._weighted,
            filters=scan.filters,
        )
        refuse_rows_in_two_classes(sources, self.fixed, self.classes)
        if label_warnings and not self.live and not any(map(len, self.fixed.samples)):
            raise DataError(f"No rows are left. {label_warnings[0]}")

        # Like parts share their dict of fields, and one of them speaks for all.
        part_of_kind = {id(part.fields): part for part in fixed_parts if part.n_rows}
        self._one_of_each_kind = list(part_of_kind.values())
        self._mixing_sizes = clumping.choose_sizes(
            self.fixed, self.classes, options, self.row_bytes
        )
        first_overlay = self.overlay(sources, (), live_parts)
        self.sampling = sampling.sampling_of(scan.sampler, first_overlay.fields)
        self.at_start = self.contents(first_overlay)
        self.n_rows = self.at_start.rules.n_rows

        self.placement = place(
            sources, self.fixed, self.at_start, self.row_bytes, options.cache_size, memory
        )
        working_bytes = self.placement.working_bytes
        clumping.refuse_beyond_memory(self._mixing_sizes, working_bytes, options.cache_size, memory)
        order_warnings = start_warnings.of_order(
            self.at_start, self.placement, options, self.row_bytes
        )
        self.warnings = [*label_warnings, *self.fixed.warnings, *order_warnings]

    def overlay(
        self, sources: Sequence[Source], snapshot: tuple[int, ...], parts: list[Part]
    ) -> Overlay:
        """Check the parts that the live sources have in a snapshot, and return what they add."""
        with_rows = self._one_of_each_kind + [part for part in parts if part.n_rows]
        errors = schema.conflicts(with_rows)
        for part in parts:
            if part.labels:
                errors += part.labels.faults()
        if errors:
            raise combined(errors)
        fields = schema.unify(with_rows)
        _check_names(fields, self.extras)
        live = PartTable(
            sources,
            parts,
            self.live,
            self.classes,
            weighted=self._weighted,
            first_row=self.fixed.n_rows,
        )
        return Overlay(snapshot, live, fields)

    def contents(self, overlay: Overlay) -> Contents:
        contents = Contents(
            self.fixed,
            overlay,
            self.classes,
            self.options,
            self.row_bytes,
            self._mixing_sizes,
            self.sampling,
        )
        sampling.check(contents)
        return contents


def _parts_with_rows(sources: Sequence[Source], scan: ScanResult) -> list[tuple[Source, Part]]:
    """Return each part that has rows, with its source. Raise if there is none."""
    with_rows = []
    for number, part in zip(scan.source_of, scan.parts, strict=True):
        if part.n_rows:
            with_rows.append((sources[number], part))
    if not with_rows:
        names = some([part.name for part in scan.parts])
        raise DataError(f"There are no rows in {names or 'the sources'}.")
    return with_rows


def _row_bytes(part: Part) -> int:
    if part.row_bytes is not None:
        return part.row_bytes
    return sum(info.nbytes for info in part.fields.values())


def _extras(
    options: Options, sources: Sequence[Source], with_rows: list[tuple[Source, Part]]
) -> list[str]:
    """Return the names of the fields that a batch has beside those of the sources."""
    has_class_index = options.make_class_index
    if has_class_index is None:
        has_class_index = any(source.label is not None for source in sources)
    extras = []
    if has_class_index:
        _require_classes("make_class_index", with_rows)
        extras.append("class_index")
    if options.make_one_hot:
        _require_classes("make_one_hot", with_rows)
        extras.append("one_hot")
    if options.class_weights is not None:
        _require_classes("class_weights", with_rows)
    if options.make_file_index:
        axis_counts = {len(part.grid.shape) if part.grid else 1 for _, part in with_rows}
        if len(axis_counts) > 1:
            problem = "file_index has a column for each sample axis"
            raise ConfigError(f"{problem}, so all sources need equally many of those.")
        extras.append("file_index")
    return extras


def _require_classes(option: str, with_rows: list[tuple[Source, Part]]) -> None:
    for source, part in with_rows:
        if source.class_name is None and source.label is None:
            cure = f"Give the source of {part.name} a class_name or a label."
            raise ConfigError(f"{option} needs classes. {cure}")


def _check_names(fields: list[schema.BatchField], extras: list[str]) -> None:
    """Raise if a field of the sources has the name of one that a batch adds."""
    taken = {field.name for field in fields}
    lengths = [f"{field.name}_length" for field in fields if field.has_lengths]
    indices = [f"{field.name}_indices" for field in fields if field.is_sparse]
    for name in extras + lengths + indices:
        if name in taken:
            cure = "Rename yours with fields={'name': 'dataset'}."
            raise ConfigError(f"A batch would have two fields named {name!r}. {cure}")
