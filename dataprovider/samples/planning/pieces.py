"""Scan some groups of one file, or the file itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from dataprovider.errors import DataError, DataProviderError, combined
from dataprovider.formats.format import GroupAddress
from dataprovider.formats.reads import READ_ERRORS
from dataprovider.samples.field import Field
from dataprovider.samples.origins.context import ReadContext
from dataprovider.samples.outside.shares import Recipient, lacks_key
from dataprovider.samples.part import Part
from dataprovider.samples.planning.examiner import Examiner, Shares
from dataprovider.samples.planning.groups import has_key, with_keys_of
from dataprovider.samples.planning.joins import Joiner
from dataprovider.samples.planning.lookalikes import Lookalikes
from dataprovider.samples.planning.parts import Site, Wanted, count_rows

T = TypeVar("T")


class Piece(NamedTuple):
    """What one process scans at a time."""

    paths: tuple[str, ...]  # a file, followed by its parallel files
    groups: Sequence[tuple[str | None, GroupAddress | None]]
    n_groups: int  # in the whole file
    shares: Sequence[Shares] = ()  # for each of `groups`, if the source has outside values


class PieceScanner(NamedTuple):
    """Goes through the groups of a piece, and raises their errors together.

    Attributes:
        path: The piece's file.
        parallel: The file of each field that is not in `path`.
        patterns: The source's `groups`.
    """

    context: ReadContext
    piece: Piece
    path: str
    wanted: Wanted
    parallel: Mapping[Field, str] = {}
    patterns: Sequence[str] = ()

    def scan(self, joiner: Joiner) -> list[Part]:
        """Return a part for each group."""
        lookalikes = Lookalikes(self.context, self.path, self.wanted)

        def scan_one(site: Site) -> Part:
            part = lookalikes.scan(site)
            joiner.add_joins(site, part, self.wanted)
            return part

        parts = self._for_each_group(scan_one)
        for part, (_, address) in zip(parts, self.piece.groups, strict=True):
            part.group_address = address
        return parts

    def survey(self) -> list[Recipient]:
        """Return as much of each group as it takes to give it its share of the outside values."""
        every_values = [field.values for field in self.wanted.own_fields if field.values]
        has_arrays = any(values.is_array for values in every_values)
        without_default = [values for values in every_values if not values.has_default]

        def survey_one(site: Site) -> Recipient:
            recipient = Recipient(site.path, site.group)
            is_unnamed = any(lacks_key(values, recipient) for values in without_default)
            if has_arrays or is_unnamed or self.wanted.segments is not None:
                return count_rows(site, self.wanted)
            return recipient

        return self._for_each_group(survey_one)

    def _for_each_group(self, work: Callable[[Site], T]) -> list[T]:
        format = self.context.format
        results = []
        errors: list[DataProviderError] = []
        for site in self._sites():
            try:
                with format.checked():
                    results.append(work(site))
            except DataProviderError as error:
                errors.append(error)
            except READ_ERRORS as error:
                errors.append(DataError(f"{self.path} cannot be read: {format.explain(error)}"))
        if errors:
            raise combined(errors)
        return results

    def _sites(self) -> Iterator[Site]:
        has_keys = any(map(has_key, self.wanted.named_datasets))
        for number, (group, _) in enumerate(self.piece.groups):
            shares = self.piece.shares[number] if self.piece.shares else {}
            site = Site(Examiner(self.context, shares), self.path, group, self.parallel)
            if has_keys and group:
                site = site._replace(with_keys=with_keys_of(group, self.patterns))
            yield site
