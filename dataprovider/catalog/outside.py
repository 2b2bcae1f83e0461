"""Share the outside values of sources out among their parts. See `samples/outside`."""

import copy
import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from dataprovider.array_types import Array
from dataprovider.errors import ConfigError
from dataprovider.samples.field import Field
from dataprovider.samples.outside.given import OutsideValues
from dataprovider.samples.outside.shares import Recipient, share_out
from dataprovider.samples.part import Part
from dataprovider.samples.planning.groups import without_linked_repeats
from dataprovider.samples.planning.pieces import Piece
from dataprovider.samples.split_keys import SplitKeys, keys_of_field
from dataprovider.sources.format_source import FormatSource
from dataprovider.sources.source import LiveSource, Source


def values_to_share(source: Source) -> list[OutsideValues]:
    """Return the arrays and mappings of which each part needs its share before it is scanned."""
    if not isinstance(source, FormatSource):
        return []
    given = [field.values for field in source._wanted.own_fields if field.values]
    return [values for values in dict.fromkeys(given) if not values.function]


def counted_once(
    source: FormatSource, pieces: Sequence[Piece], surveys: Sequence[Sequence[Recipient]]
) -> tuple[list[Recipient], list[bool]]:
    """Return the files or groups that get a share, and whether each surveyed one is among them."""
    recipients = list(itertools.chain(*surveys))
    addresses = [address for piece in pieces for _, address in piece.groups]
    is_counted = [True] * len(recipients)
    if any(addresses):
        # A group that several files lead to is one part, and so gets one share.
        parts = []
        for recipient, address in zip(recipients, addresses, strict=True):
            stamps = (source._format.stamp_of(recipient.path),)
            parts.append(Part(recipient.name, 0, {}, stamps=stamps, group_address=address))
        counted = set(map(id, without_linked_repeats(parts)))
        is_counted = [id(part) in counted for part in parts]
    return list(itertools.compress(recipients, is_counted)), is_counted


def for_each_source(field: Field, of_sources: Sequence[Sequence[Recipient]]) -> list[Field]:
    """Cut a field whose array has an entry for each row of several sources into one for each."""
    assert field.values
    shares = iter(share_out(field.values, list(itertools.chain(*of_sources)), len(of_sources)))
    fields = []
    start = 0
    for recipients in of_sources:
        of_source = itertools.islice(shares, len(recipients))
        stop = start + sum(len(share.entries) for share in of_source if share)
        fields.append(copy.copy(field))
        vars(fields[-1])["values"] = field.values.between(start, stop)
        start = stop
    return fields


def with_shares(
    source: FormatSource, pieces: Sequence[Piece], surveys: Sequence[Sequence[Recipient]]
) -> list[Piece]:
    """Return all pieces of a source with their shares, given the survey of each."""
    recipients, is_counted = counted_once(source, pieces, surveys)
    if not recipients:
        return list(pieces)

    every_values = values_to_share(source)
    shares = zip(*(share_out(values, recipients) for values in every_values), strict=True)
    remaining = iter(is_counted)
    completed = []
    for piece in pieces:
        groups = [group for group in piece.groups if next(remaining)]
        of_groups = [dict(zip(every_values, next(shares), strict=True)) for _ in groups]
        completed.append(piece._replace(groups=groups, shares=of_groups))
    return completed


def with_split_keys(source: Source, field: Field, parts: list[Part]) -> list[Part]:
    """Carry out `split_by=Field(values=...)` for a source that only offers its fields."""
    values = field.values
    assert values
    if values.function or values.has_default or isinstance(source, LiveSource):
        raise ConfigError(
            f"{values} cannot split a {type(source).__name__}, or serve as its sampler's field. "
            "That takes an array or a mapping without a default, and a source whose rows stay the "
            "same. Otherwise, name one of the source's own fields."
        )
    if field.index or field.columns is not None or field.dtype is not None:
        raise ConfigError(
            f"{values} takes no index, columns or dtype as the split_by of a "
            f"{type(source).__name__}. Apply those to the values before you give them."
        )
    recipients = [Recipient(part.name, n_rows=part.n_rows) for part in parts]
    completed = []
    for part, share in zip(parts, share_out(values, recipients), strict=True):
        if share and part.n_rows:
            part = replace(part, split_keys=_keys_of(share.entries, source.split_by, part.name))
        completed.append(part)
    return completed


def _keys_of(entries: Array, field: Field, where: str) -> SplitKeys:
    return keys_of_field(field)(lambda rows: entries[rows.start : rows.stop], len(entries), where)
