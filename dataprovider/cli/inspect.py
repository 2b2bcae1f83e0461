"""`dataprovider inspect`."""

from collections.abc import Sequence

import click

from dataprovider.cli.output import table
from dataprovider.errors import DataProviderError, combined
from dataprovider.formats.format import Format
from dataprovider.text import printable

_HEADINGS = ["dataset", "shape", "type", "chunks", "filters", "read path"]


@click.command()
@click.argument("given", metavar="FILES...", nargs=-1, required=True)
@click.option("--config", is_flag=True, help="Print a TOML config for these files instead.")
def inspect(given: Sequence[str], config: bool) -> None:
    """Show each dataset of HDF5 files or Zarr stores, and how it would be read."""
    from dataprovider.inspection.files import find_files
    from dataprovider.inspection.suggestion import suggest

    files = find_files(given)
    if config:
        suggestion, _ = suggest(files)
        # TOML is UTF-8, whatever the terminal is.
        click.echo(suggestion.as_toml().encode(), nl=False)
        return
    errors = []
    for path in files.paths:
        try:
            click.echo(_description(files.format, path))
        except DataProviderError as error:
            errors.append(error)
    if errors:
        raise combined(errors)


def _description(format: Format, path: str) -> str:
    """Return a file's name, a table of its datasets, and the warnings about those."""
    from dataprovider.inspection import outline
    from dataprovider.inspection.conventions.known import convention_of
    from dataprovider.inspection.entries import entries

    with format.checked():
        tree = outline.tree_of(format, path)
        root = format.open(path)
        all_entries = entries(root, tree)
        convention = convention_of(root, tree)

    title = printable(path)
    if convention and convention.has_samples:
        title += f" ({convention.name}; --config shows how to read its samples)"
    elif convention:
        title += f" ({convention.name}; it has no samples)"
    rows = [_HEADINGS]
    warnings = []
    for entry in all_entries:
        how = f"{entry.read_path}: {entry.reason}"
        rows.append([entry.name, entry.shape, entry.dtype, entry.chunks, entry.filters, how])
        warnings += [printable(f"Warning: {entry.name}: {text}") for text in entry.warnings]
    return "\n".join([title, table(rows, left=len(_HEADINGS)), *warnings, ""])
