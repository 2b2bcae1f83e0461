"""`dataprovider serve`."""

from contextlib import suppress
from pathlib import Path

import click

from dataprovider import service
from dataprovider.comm import runtime
from dataprovider.text import printable


@click.command()
@click.argument("config")
@click.option("--name", help="What consumers connect to. By default the config file's name.")
@click.option(
    "--detach", is_flag=True, help="Return once the service is ready, and leave it running."
)
def serve(config: str, name: str | None, detach: bool) -> None:
    """Serve the stream of a TOML config to any number of jobs."""
    name = Path(config).stem if name is None else name
    coordinator = service.serve(config, name, detach)
    for text in coordinator.warnings:
        click.echo(printable(f"Warning: {text}"), err=True)
    click.echo(
        printable(
            f"Serving {name!r} (pid {coordinator.pid}). Log: {runtime.log_file(coordinator.folder)}"
        )
    )
    if not detach:
        with suppress(KeyboardInterrupt):
            coordinator.wait()
        coordinator.stop(wait_for_writers=False)
