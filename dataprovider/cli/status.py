"""`dataprovider status`."""

import json
import time
from contextlib import suppress

import click
import msgspec

from dataprovider import service
from dataprovider.cli.output import table
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import ServiceError
from dataprovider.sizes import format_size
from dataprovider.text import printable

_WATCH_SECONDS = 1


@click.command()
@click.argument("name", required=False)
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print one line of JSON: an object, or with no name a list.",
)
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
def status(name: str | None, as_json: bool, watch: bool) -> None:
    """Show a service's consumers, workers and bottleneck, or list all services."""
    with suppress(KeyboardInterrupt):
        while True:
            text = _all(as_json) if name is None else _one(service.status(name), as_json)
            if watch and not as_json:
                click.clear()
            click.echo(text)
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)


def _all(as_json: bool) -> str:
    found: dict[str, Statistics | str] = {}
    for name in service.running():
        try:
            found[name] = service.status(name)
        except ServiceError as error:
            found[name] = str(error)
    if as_json:
        entries = [
            {"name": name, "error": each} if isinstance(each, str) else each
            for name, each in found.items()
        ]
        return json.dumps(msgspec.to_builtins(entries))
    rows = [
        [name, each, "", "", ""]
        if isinstance(each, str)
        else [name, "serving", each.pid, len(each.consumers), f"{each.uptime_seconds:,.0f} s"]
        for name, each in found.items()
    ]
    return (
        table([["service", "state", "pid", "consumers", "uptime"], *rows], 2)
        if rows
        else "No service is running."
    )


def _one(s: Statistics, as_json: bool) -> str:
    if as_json:
        return json.dumps(msgspec.to_builtins(s))
    consumers = [
        [
            c.pid,
            f"{c.rank}/{c.world_size}",
            c.epoch,
            f"{c.batch:,}",
            f"{c.rows_per_second:,.0f}",
            f"{c.waiting_share:.0%}",
        ]
        for c in s.consumers
    ]
    workers = [
        [w.role, w.pid, f"{w.cpu_seconds:,.1f} s", format_size(w.memory_bytes)] for w in s.workers
    ]
    sections = [
        printable(f"{s.name}: pid {s.pid}, up {s.uptime_seconds:,.0f} s. Log: {s.log_file}"),
        table([["consumer", "rank", "epoch", "batch", "rows/s", "waiting"], *consumers])
        if consumers
        else "No consumers.",
        table([["worker", "pid", "CPU", "memory"], *workers]),
        f"Time: planning {s.planning_seconds:,.1f} s, reading {s.reading_seconds:,.1f} s, decoding "
        f"{s.decoding_seconds:,.1f} s, user functions {s.user_function_seconds:,.1f} s\n"
        f"Cache: {format_size(s.cache_bytes)}, {s.cache_hits:,} hits, {s.cache_misses:,} misses\n"
        f"Network: {format_size(s.bytes_fetched)} in {s.requests:,} requests, "
        f"{s.retries:,} retries, "
        f"{s.network_seconds:,.1f} s of waiting\n"
        f"Buckets: {s.n_buckets} of {format_size(s.bucket_bytes)}. Restarts: {s.restarts}",
        s.bottleneck,
    ]
    return "\n\n".join(sections)
