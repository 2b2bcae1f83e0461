"""`dataprovider preview`."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from dataprovider.cli.given import provider_for
from dataprovider.errors import ConfigError, without_secrets
from dataprovider.files.atomic import AtomicFile
from dataprovider.text import printable


@click.command()
@click.argument("file_or_config")
@click.option(
    "--out", default="preview.png", show_default=True, help="The PNG file to write, or to replace."
)
@click.option(
    "--field",
    "fields",
    multiple=True,
    help="A dataset to read. By default, what `inspect --config` takes.",
)
def preview(file_or_config: str, out: str, fields: Sequence[str]) -> None:
    """Draw what the model will get: the first rows of each field, and the class shares along an
    epoch.
    """
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError(
            "preview needs matplotlib. "
            "Run `pip install matplotlib`, or install the extra 'preview'."
        )
    if Path(out).suffix.lower() != ".png":
        raise ConfigError(f"--out must name a .png file, not {out}.")
    from dataprovider.cli.picture import figure, sample

    alone: dict[str, Any] = dict(
        n_readers=0, n_generators=1, writers=(), delivery_function=None, max_batches=None
    )
    with (
        AtomicFile(out, overwrite=True) as file,
        provider_for(file_or_config, fields, **alone) as provider,
    ):
        figure.draw(sample.take(provider), printable(without_secrets(file_or_config))).savefig(
            file, format="png"
        )
    click.echo(printable(f"Wrote {out}."))
