"""How a handle shows itself, at a prompt and in a notebook. Nothing here starts a process or asks one."""

from collections.abc import Iterable, Sequence
from html import escape

from dataprovider.generator import class_mix
from dataprovider.generator.position import Position
from dataprovider.text import printable

_MAX_LINES = 50  # of a table


def place_of(position: Position) -> str:
    stream, (epoch, step) = position.stream, position.step_in_epoch
    words = [f"{position.rules.n_rows:,} rows in batches of {stream.batch_size:,}", f"epoch {epoch}, batch {step:,}"]
    words += [f"rank {stream.rank} of {stream.world_size}"] if stream.world_size > 1 else []
    return ", ".join([*words, *(["closed"] if position.closed else [])])


def as_html(title: str, position: Position) -> str:
    info, rules, stream = position.info, position.rules, position.stream
    sizes = [f"{rules.n_rows:,}", f"{len(info.files):,}", f"{position.schedule.usual.batches(stream.rank):,}"]
    fields = [
        (name, dtype, str(tuple(length if length >= 0 else None for length in shape)))
        for name, (dtype, shape) in info.fields.items()
    ]
    tables = [
        _table(["rows", "files", "batches in an epoch"], [sizes]),
        _table(["field, before process_function" if info.processed else "field", "type", "shape of a row"], fields),
    ]
    if counts := class_mix.counts(info, rules):
        weights = stream.mix.weights if stream.mix else info.weights
        weight_of = {name: weight for (name, _), weight in zip(info.class_places, weights, strict=False)}
        shares, total = weight_of or counts, sum(weights) or rules.n_rows
        lines = [(name, f"{count:,}", f"{shares.get(name, 0) / total:.1%}") for name, count in counts.items()]
        tables.append(_table(["class", "rows", "share of a batch"], lines))
    return f'<div class="tex2jax_ignore mathjax_ignore"><code>{_text(title)}</code>{"".join(tables)}</div>'


def _table(headings: Sequence[str], lines: Sequence[Iterable[object]]) -> str:
    more = [[f"and {len(lines) - _MAX_LINES:,} more"]] if len(lines) > _MAX_LINES else []
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = ("".join(f"<td>{_text(cell)}</td>" for cell in line) for line in [*lines[:_MAX_LINES], *more])
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{line}</tr>' for line in body)}</table>"


def _text(value: object) -> str:
    return escape(printable(str(value)))
