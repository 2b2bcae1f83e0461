"""`dataprovider inspect`."""

from collections.abc import Sequence

import click

from dataprovider.cli.output import table
from dataprovider.errors import DataProviderError, combined
from dataprovider.text import printable

_HEADINGS = ["dataset", "shape", "type", "chunks", "filters", "read path"]


@click.command()
@click.argument("given", metavar="FILES...", nargs=-1, required=True)
@click.option("--config", is_flag=True, help="Print a TOML config for these files instead.")
def inspect(given: Sequence[str], config: bool) -> None:
    """Show each dataset of HDF5 files or Zarr stores, and how it would be read."""
    from dataprovider.inspection import conventions, inspection, outline, suggestion

    files = inspection.find_files(given)
    if config:
        # TOML is UTF-8, whatever the terminal is
        click.echo(suggestion.suggest(files).as_toml().encode(), nl=False)
        return
    format = files.format
    errors = []
    for path in files.paths:
        try:
            with format.checked():
                tree = outline.tree_of(format, path)
                entries = inspection.entries(format, path, tree)
                convention = conventions.format_of(format, path, tree)
        except DataProviderError as error:
            errors.append(error)
            continue
        rows = [
            [e.name, e.shape, e.dtype, e.chunks, e.filters, f"{e.read_path}: {e.reason}"]
            for e in entries
        ]
        click.echo(
            printable(path)
            + (f" ({convention}; --config shows how to read its samples)" if convention else "")
        )
        click.echo(table([_HEADINGS, *rows], left=len(_HEADINGS)))
        for entry in entries:
            for warning in entry.warnings:
                click.echo(printable(f"Warning: {entry.name}: {warning}"))
        click.echo()
    if errors:
        raise combined(errors)
