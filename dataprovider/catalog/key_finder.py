"""Give parts what their rows are split and sampled by, once the scan has found those parts."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from dataprovider.catalog import outside, sampler_keys
from dataprovider.samples.field import Field
from dataprovider.samples.outside.shares import Recipient
from dataprovider.samples.part import Part
from dataprovider.sources.format_source import FormatSource
from dataprovider.sources.source import Source

Job = tuple[Any, ...]
"""The arguments of one call. The first is a source."""

Results = Sequence[Any]
Work = Callable[..., Results]

Run = Callable[[Work, Sequence[Job]], list[Results]]
"""Does the same work for each job, and returns the results of each."""


def _run_in_turn(work: Work, jobs: Sequence[Job]) -> list[Results]:
    return [work(*job) for job in jobs]


def with_split_keys(source: Source, parts: list[Part]) -> list[Part]:
    """Return a source's parts, with the keys that a split by a field needs."""
    if not (isinstance(source.split_by, Field) and source.split):
        return parts
    if source.split_by.values and not isinstance(source, FormatSource):
        return outside.with_split_keys(source, source.split_by, parts)
    with_keys = []
    for part in parts:
        if part.n_rows:
            part = replace(part, split_keys=part.split_keys or source.split_keys(part))
        with_keys.append(part)
    return with_keys


class KeyFinder:
    """Sets `Part.sampler_keys`, if the sampler needs any.

    Args:
        parts_of: Scans a source. Only a `FormatSource` needs that, and a snapshot has none.
    """

    def __init__(
        self,
        sampler: Any,
        run: Run = _run_in_turn,
        parts_of: Callable[[Source], list[Part]] | None = None,
    ) -> None:
        self._sampler = sampler
        self._run = run
        self._parts_of = parts_of

    def add_keys(
        self, sources: Sequence[Source], parts: Sequence[Part], source_of: Sequence[int]
    ) -> None:
        field = sampler_keys.field_of(self._sampler)
        if field:
            of_sources: list[list[Part]] = [[] for _ in sources]
            for number, part in zip(source_of, parts, strict=True):
                of_sources[number].append(part)
            shares = self._for_each_source(field, sources, of_sources)
            for source, of_source, share in zip(sources, of_sources, shares, strict=True):
                self._add_values(source, of_source, share)
        elif sampler_keys.needs_shapes(self._sampler):
            pairs = zip(source_of, parts, strict=True)
            self._add_shapes([(sources[number], part) for number, part in pairs if part.n_rows])

    def _add_shapes(self, jobs: list[tuple[Source, Part]]) -> None:
        def measure(source: Source, part: Part) -> list[Any]:
            return [sampler_keys.keys_from_shapes(self._sampler, source, part)]

        for (_, part), (keys,) in zip(jobs, self._run(measure, jobs), strict=True):
            part.sampler_keys = keys

    def _add_values(self, source: Source, parts: list[Part], field: Field) -> None:
        """Read a field as the split keys of a copy of the source."""
        twin = sampler_keys.split_by_field(source, field)
        if isinstance(source, FormatSource):
            assert self._parts_of
            twin_parts = self._parts_of(twin)
        else:
            twin_parts = with_split_keys(twin, [replace(part, split_keys=None) for part in parts])
        for part, twin_part in zip(parts, twin_parts, strict=True):
            if part.n_rows:
                part.sampler_keys = sampler_keys.keys_from_twin(part, twin_part, field)

    def _for_each_source(
        self, field: Field, sources: Sequence[Source], of_sources: list[list[Part]]
    ) -> list[Field]:
        """Return a sampler's field for each source. An array runs through all of them in turn."""
        has_entries_for_rows = field.values and field.values.is_array and not field.index
        if len(sources) == 1 or not has_entries_for_rows:
            return [field] * len(sources)
        recipients = []
        for source, parts in zip(sources, of_sources, strict=True):
            twin = sampler_keys.split_by_field(source, field)
            if isinstance(twin, FormatSource):
                recipients.append(self._recipients_in(twin))
            else:
                recipients.append([Recipient(part.name, n_rows=part.n_rows) for part in parts])
        return outside.for_each_source(field, recipients)

    def _recipients_in(self, source: FormatSource) -> list[Recipient]:
        item_jobs = [(source, item) for item in source.locate()]
        pieces = list(itertools.chain(*self._run(type(source).divide, item_jobs)))
        surveys = self._run(type(source).survey, [(source, piece) for piece in pieces])
        return outside.counted_once(source, pieces, surveys)[0]
