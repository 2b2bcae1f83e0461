"""`dataprovider inspect`."""

import json
from collections.abc import Sequence

import click

from dataprovider.cli.output import printable, table
from dataprovider.errors import DataProviderError, combined
from dataprovider.files.maps import FileMaps
from dataprovider.sizes import MIB
from dataprovider.sources.hdf5.field import UNSET, Field

_BATCH_BYTES = 64 * MIB  # a suggested batch is 256 rows, or fewer if they would be larger than this


@click.command()
@click.argument("files", nargs=-1, required=True)
@click.option("--config", is_flag=True, help="Print a TOML config for these files instead.")
def inspect(files: Sequence[str], config: bool) -> None:
    """Show each dataset of HDF5 files, and how it would be read."""
    from dataprovider.sources.hdf5.open_files import OpenFiles
    from dataprovider.sources.hdf5.tools import inspection

    paths = inspection.expand(files)
    if config:
        click.echo(_config(paths))
        return
    files_open, errors = OpenFiles(FileMaps()), []
    for path in paths:
        try:
            entries = inspection.entries(files_open, path)
        except DataProviderError as error:
            errors.append(error)
            continue
        rows = [
            [
                e.name,
                e.shape,
                e.dtype,
                e.chunks or "-",
                "+".join(e.filters) or "-",
                f"{e.read_path or 'unreadable'}: {e.reason}",
            ]
            for e in entries
        ]
        click.echo(printable(path))
        click.echo(table([["dataset", "shape", "type", "chunks", "filters", "read path"], *rows], left=6))
        for entry in entries:
            for warning in entry.warnings:
                click.echo(printable(f"Warning: {entry.name}: {warning}"))
        click.echo()
    if errors:
        raise combined(errors)


def _config(paths: list[str]) -> str:
    from dataprovider.sources.hdf5.tools import suggestion

    guess = suggestion.suggest(paths)
    lines = [
        "version = 1",
        f"batch_size = {max(1, min(256, _BATCH_BYTES // guess.row_bytes))}",
        "",
        "[[sources]]",
        f"path = {_quoted(paths[0]) if len(paths) == 1 else '[' + ', '.join(map(_quoted, paths)) + ']'}",
        *([f"groups = {_quoted(guess.groups)}"] if guess.groups else []),
        "",
        "[sources.fields]",
        *(f"{_quoted(name)} = {_field(field)}" for name, field in guess.fields.items()),
    ]
    return "\n".join(lines)


def _field(field: Field) -> str:
    options = {"dataset": field.datasets[0]}
    options |= {} if field.dtype is None else {"dtype": field.dtype.name}
    options |= {} if field.ragged is None else {"ragged": field.ragged}
    pairs = [f"{key} = {_quoted(value)}" for key, value in options.items()]
    if field.sample_axis != UNSET:
        pairs.append(f"sample_axis = {json.dumps('none' if field.sample_axis is None else field.sample_axis)}")
    return _quoted(field.datasets[0]) if len(pairs) == 1 else "{ " + ", ".join(pairs) + " }"


def _quoted(text: str) -> str:
    """A TOML string in ASCII, which means the same in any terminal and encoding."""
    plain = (c if " " <= c <= "~" and c not in '"\\' else f"\\U{ord(c):08X}" for c in text)
    return f'"{"".join(plain)}"'
