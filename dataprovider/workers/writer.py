"""A background writer: a consumer of the provider's own stream."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dataprovider.comm import control
from dataprovider.comm.messages import Failure
from dataprovider.config.launcher import Shard
from dataprovider.errors import blame
from dataprovider.generator.batch import Batch
from dataprovider.generator.feed import Feed
from dataprovider.plan.schedule import schedule_of
from dataprovider.plan.stream import Stream
from dataprovider.workers.context import Context


def run(context: Context, number: int, folder: Path, shard: Shard, lifeline: socket.socket) -> None:
    what = "A writer"
    try:
        writer = context.functions.writers[number]
        what = f"The writer of {writer.path}"
        writer.check(stamp.path for part in context.catalog.parts for stamp in part.stamps)
        writer.write(_batches(Feed(folder), shard))
    except (Exception, SystemExit) as error:
        with suppress(OSError):
            lifeline.sendall(control.frame(control.Refusal(Failure.of(blame(what, error)).clipped())))


def _batches(feed: Feed, shard: Shard) -> Iterator[Batch]:
    """One epoch, or `max_batches`."""
    info = feed.info
    stream, rules, left, epoch = Stream(info.seed, info.batch_size, *shard), info.rules, info.max_batches, 0
    while left != 0:
        if info.live:
            found = feed.refresh(epoch, None)
            stream, rules = replace(stream, snapshot=found.snapshot or ()), found.applied_to(rules)
        count = min(length := schedule_of(rules, stream).length(epoch), left or length)
        feed.seek(stream, epoch, 0, length, 0, count)
        for _ in range(count):
            batch = feed.next()
            assert batch is not None
            yield batch
        left, epoch = left - count if left and count and rules.wrap_examples else 0, epoch + 1
    feed.close()
