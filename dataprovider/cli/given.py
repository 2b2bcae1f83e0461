"""The argument FILE_OR_CONFIG."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from dataprovider.errors import some
from dataprovider.provider import DataProvider
from dataprovider.text import printable

_BATCH_SIZE = 256


def provider_for(
    file_or_config: str, fields: Sequence[str] = (), batch_size: int | None = None, **overrides: Any
) -> DataProvider:
    """Make a provider from a TOML config, from `fields` of some files, or from a guess about those.

    It gets every row also under a launcher, unless a config asks for a shard.
    """
    from dataprovider.inspection.files import source_type_of

    if batch_size:
        overrides["batch_size"] = batch_size
    if Path(file_or_config).suffix.lower() == ".toml":
        if fields:
            raise click.UsageError(
                "--field is for HDF5 files and Zarr stores. A config names its own fields."
            )
        return _from_config(file_or_config, overrides)

    overrides["world_size"] = 1
    if fields:
        source = source_type_of([file_or_config])(file_or_config, fields)
        return DataProvider(source, **{"batch_size": _BATCH_SIZE, **overrides})
    return _from_a_guess(file_or_config, overrides)


def _from_config(config: str, overrides: dict[str, Any]) -> DataProvider:
    provider = DataProvider.from_config(config, **overrides)
    if provider._recipe.options.shard is None:
        provider._recipe = provider._recipe.with_options(world_size=1)
    return provider


def _from_a_guess(files: str, overrides: dict[str, Any]) -> DataProvider:
    """Nothing is trained on these rows, so the usual choice will do if the user is told."""
    from dataprovider.inspection.files import find_files
    from dataprovider.inspection.suggestion import suggest

    suggestion, is_open = suggest(find_files([files]), takes_the_usual=True)
    sentences = [f"A sample is {suggestion.choice.sample}."]
    if is_open:
        sentences.append("The files leave that open, and this is the usual choice.")
    if suggestion.held_out:
        sentences.append(f"Held out: {some(suggestion.held_out, 3)}.")
    sentences.append("`dataprovider inspect --config` has more.")
    click.echo(printable(" ".join(sentences)), err=True)
    return DataProvider(suggestion.sources, **suggestion.options | overrides)
