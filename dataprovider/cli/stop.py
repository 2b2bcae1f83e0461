"""`dataprovider stop`."""

import click

from dataprovider import service


@click.command()
@click.argument("name")
def stop(name: str) -> None:
    """Stop a service, once its writers have finished. Its consumers get a ServiceError."""
    service.stop(name)
    click.echo(f"Stopped {name!r}.")
