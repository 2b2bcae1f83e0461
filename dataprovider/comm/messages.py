"""The small messages that cross a comm driver. Arrays and row lists lie in shared memory."""

import msgspec
from msgspec import Struct

from dataprovider import errors
from dataprovider.plan.cursor import Cursor
from dataprovider.plan.stream import Count, Stream

_TEXT_LIMIT = 3400  # bytes, so that a failure fits in any message


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


class Failure(Struct, array_like=True):
    """An error on its way to the consumer."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: errors.DataProviderError) -> "Failure":
        kinds = (errors.ConfigError, errors.DataError, errors.ServiceError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), errors.WorkerError)
        return cls(kind.__name__, str(error).encode(errors="backslashreplace").decode())

    def clipped(self) -> "Failure":
        data, half = self.text.encode(), _TEXT_LIMIT // 2
        if len(data) <= _TEXT_LIMIT:
            return self
        return Failure(
            self.kind, (data[:half] + b"\n[...]\n" + data[-half:]).decode(errors="ignore")
        )

    def error(self) -> errors.DataProviderError:
        error: errors.DataProviderError = getattr(errors, self.kind)(self.text)
        return error


class Span(Struct, array_like=True, frozen=True):
    """Consecutive batches of one epoch of a stream."""

    stream: Stream
    epoch: int
    first: int
    count: int


class Seat(Struct, array_like=True, frozen=True):
    """One rank at the start of an epoch, for which it must get the same snapshot as its job's other
    ranks.
    """

    job: str  # equal for the ranks of a job, and as different as can be for other jobs
    epoch: Count
    rank: Count
    world_size: Count
    pid: int  # of the consumer
    binding: bool  # as in `Refresh`


# From a generator


class Attach(Message):
    """The first message on any channel: the other end is open."""


class Seek(Message):
    """Deliver from here on.

    Buckets that were announced before are given up, except those in `held`.
    """

    token: Count  # repeated in each answer, so that answers to an earlier seek can be told apart
    cursor: Cursor
    held: list[int]


class Advance(Message):
    """Where the generator stands. Buckets that it has finished are free, except those in `held`."""

    finished: Count  # buckets, since the seek
    held: list[int]
    epoch: Count
    batch: Count
    rows: Count  # delivered since it attached
    seconds: float  # since it first asked for a batch
    waited: float  # the part of them that it spent waiting
    waiting: bool  # whether it has asked for a batch that is not there


class Refresh(Message):
    """Ask for the data as of now, or as of `snapshot`. The answer is a `Refreshed`."""

    token: Count
    epoch: Count
    snapshot: tuple[int, ...] | None
    binding: bool  # the epoch is starting; otherwise the generator only wants the sizes
    seat: Seat | None = None


class CountBatches(Message):
    """Ask how many batches a sampler makes of an epoch. The answer is a `Counted`.

    The coordinator passes this on to a filler.
    """

    token: Count
    stream: Stream
    epoch: Count
    slot: int | None = None  # as in `Plan`; the coordinator fills this in


# To a generator


class Counted(Message):
    """The batches of all ranks together, in what the stream has left of the epoch."""

    token: int
    n_batches: int = 0
    is_lasting: bool = False  # whether every whole epoch has equally many
    seconds: float = 0  # that the filler took
    failure: Failure | None = None


class Ready(Message):
    """A bucket holds `count` batches. A `failure` stands in the place of the batch after them."""

    token: int
    bucket: int
    first: int
    count: int
    size: int
    lent: bool  # no other generator will see this bucket
    failure: Failure | None


class Refreshed(Message):
    """A snapshot, and the slot that has its rules.

    No snapshot means that the one asked for is gone.
    """

    token: int
    snapshot: tuple[int, ...] | None = None
    slot: int = 0  # the coordinator fills this in
    failure: Failure | None = None


# To a worker


class Plan(Message):
    bucket: int
    span: Span
    fresh: bool  # the first bucket after a seek
    look_ahead: bool
    slot: int | None = None  # that has the overlay of the span's snapshot


class Decode(Message):
    blocks: list[int]
    addresses: list[int]
    untouched: int  # the cache has never been written from this address on


class Read(Message):
    bucket: int
    span: Span
    share: int = 0  # of `shares` readers that fill one large batch together
    shares: int = 1
    careful: bool = False  # announce each batch, since this work has killed a reader before
    slot: int | None = None
    # all blocks are in the cache for good, so the request has no addresses of its own
    settled: bool = False


class Snap(Message):
    """Take a snapshot, or hold `snapshot` again, for a `Refresh`.

    Unless it is in `keep`, write it into `slot`.
    """

    token: int
    snapshot: tuple[int, ...] | None
    keep: list[tuple[int, ...]]  # snapshots that are in use, and must stay readable
    slot: int
    seat: Seat | None = None


Task = Plan | Decode | Read | Snap | CountBatches


# From a worker


class Working(Message):
    """A careful read starts on a batch."""

    batch: int
    what: str


class Traffic(Struct, array_like=True, gc=False):
    """With the servers of remote files."""

    bytes_fetched: int = 0
    requests: int = 0
    retries: int = 0
    seconds: float = 0  # of waiting for them

    def add(self, other: "Traffic") -> None:
        self.bytes_fetched += other.bytes_fetched
        self.requests += other.requests
        self.retries += other.retries
        self.seconds += other.seconds


class Done(Message):
    """The oldest task is over."""

    seconds: float = 0
    user_seconds: float = 0  # the part of it that was spent in the user's functions
    decoding_seconds: float = 0  # and the part that was spent decoding
    rows: int = 0
    rows_decoded: int = 0
    good: int = 0  # batches in the bucket
    size: int = 0  # its bytes
    failure: Failure | None = None
    failed_blocks: list[int] = []
    traffic: Traffic | None = None
    # the part of `seconds` in which the reader neither ran nor waited for a CPU
    blocked_seconds: float = 0
    n_blocks: int = 0  # that a planned read needs of the cache
    rows_past_the_cache: int = 0  # that a sampler has scattered too widely for it
    # A share of a batch has failed, and its bad rows must be left out. That changes the layout.
    needs_one_reader: bool = False


encode = msgspec.msgpack.Encoder().encode
from_generator = msgspec.msgpack.Decoder(Attach | Seek | Advance | Refresh | CountBatches).decode
to_generator = msgspec.msgpack.Decoder(Ready | Refreshed | Counted).decode
to_worker = msgspec.msgpack.Decoder(Task).decode
from_worker = msgspec.msgpack.Decoder(Attach | Working | Done | Refreshed | Counted).decode
