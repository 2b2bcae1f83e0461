"""The argument FILE_OR_CONFIG."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from dataprovider.provider import DataProvider
from dataprovider.text import printable


def provider_for(
    file_or_config: str, fields: Sequence[str] = (), batch_size: int | None = None, **overrides: Any
) -> DataProvider:
    """Make a provider from a TOML config, or else from `fields` of some files, or else from what
    those suggest.

    It gets every row also under a launcher, unless a config asks for a shard.
    """
    from dataprovider.inspection import inspection, suggestion

    if Path(file_or_config).suffix.lower() == ".toml":
        if fields:
            raise click.UsageError(
                "--field is for HDF5 files and Zarr stores. A config names its own fields."
            )
        if batch_size:
            overrides["batch_size"] = batch_size
        provider = DataProvider.from_config(file_or_config, **overrides)
        if provider._recipe.options.shard is None:
            provider._recipe = provider._recipe.with_options(world_size=1)
        return provider
    overrides["world_size"] = 1
    if fields:
        source = inspection.source_type_of([file_or_config])(file_or_config, fields)
        return DataProvider(source, batch_size=batch_size or 256, **overrides)
    found = suggestion.suggest(inspection.find_files([file_or_config]))
    click.echo(
        printable(f"A sample is {found.choice.sample}. `dataprovider inspect --config` has more."),
        err=True,
    )
    return DataProvider(found.source, batch_size=batch_size or found.batch_size, **overrides)
