"""`dataprovider inspect`."""

from collections.abc import Sequence
from typing import Any

import click
import tomli_w

from dataprovider.cli.output import table
from dataprovider.errors import DataProviderError, combined
from dataprovider.files.maps import FileMaps
from dataprovider.sizes import MIB
from dataprovider.sources.field import UNSET, Field
from dataprovider.text import printable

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
        click.echo(_config(paths).encode(), nl=False)  # TOML is UTF-8, whatever the terminal is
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
    source: dict[str, Any] = {"path": paths[0] if len(paths) == 1 else paths}
    source |= {"groups": guess.groups} if guess.groups else {}
    source["fields"] = {name: _field(field) for name, field in guess.fields.items()}
    batch_size = max(1, min(256, _BATCH_BYTES // guess.row_bytes))
    return tomli_w.dumps({"version": 1, "batch_size": batch_size, "sources": [source]})


def _field(field: Field) -> str | dict[str, Any]:
    options: dict[str, Any] = {"dataset": field.datasets[0]}
    options |= {} if field.dtype is None else {"dtype": field.dtype.name}
    options |= {} if field.ragged is None else {"ragged": field.ragged}
    if field.sample_axis != UNSET:
        options["sample_axis"] = "none" if field.sample_axis is None else field.sample_axis
    return field.datasets[0] if len(options) == 1 else options
