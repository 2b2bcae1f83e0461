"""`dataprovider pack`."""

import itertools
import os

import click

from dataprovider.errors import ConfigError
from dataprovider.provider import DataProvider
from dataprovider.sizes import format_size
from dataprovider.text import printable
from dataprovider.writing.writer import COMPRESSIONS, H5Writer


@click.command()
@click.argument("config")
@click.argument("out")
@click.option("--compression", type=click.Choice(COMPRESSIONS), help="By default there is none.")
@click.option("--overwrite", is_flag=True, help="Replace OUT if it exists.")
def pack(config: str, out: str, compression: str | None, overwrite: bool) -> None:
    """Save one epoch of a TOML config, or its max_batches, as an HDF5 file that reads quickly."""
    from tqdm import tqdm

    if out.rstrip("/").lower().endswith((".zarr", ".zarr.zip")):
        raise ConfigError(f"pack writes an HDF5 file, but {out} names a Zarr store. Use .h5.")
    writer = H5Writer(out, compression=compression, overwrite=overwrite)
    writer.check([])
    with DataProvider.from_config(config, delivery_function=None, writers=()) as provider:
        writer.check([*provider.files, *provider._position.info.other_files])
        most = provider._recipe.options.max_batches
        total = len(provider) if most is None else most
        rows = writer.write(
            tqdm(itertools.islice(provider.generate(), total), total=total, unit=" batches")
        )
    click.echo(
        printable(
            f"Wrote {rows:,} rows, {format_size(os.path.getsize(writer.path))}, to {writer.path}."
        )
    )
