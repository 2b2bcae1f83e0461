"""When a request is tried again, and when it is given up."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from dataprovider.comm.messages import Traffic
from dataprovider.errors import DataProviderError
from dataprovider.files.remote import failures

T = TypeVar("T")

GIVE_UP_SECONDS = 30.0  # of failing, for one request
STALL_SECONDS = 5.0  # without a byte; this doubles with each stall
MAX_ASKED_SECONDS = 480.0  # of pauses that a server asks of one request; worker_timeout is 600
_UNREACHABLE_SECONDS = 1.0  # for a server that has never answered, whose URL is likely wrong
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 4.0


class Retrier:
    """Makes the requests to one server.

    A pause that the server asks of one request holds for all. Once one request has been given
    up, the others do not wait again until the server is back.

    Args:
        slots: Bounds the requests that are in flight, to all servers together.
        traffic: Where requests and retries are counted.
    """

    def __init__(self, slots: asyncio.Semaphore, traffic: Traffic) -> None:
        self._slots = slots
        self._traffic = traffic
        self._jitter = random.Random()
        self._has_given_up = False
        self._has_answered = False
        self._paused_until = 0.0

    async def run(
        self, request: Callable[[float], Awaitable[T]], name: str, secrets: list[str]
    ) -> T:
        """Return what `request(patience)` gives, or raise a `DataError` about the file `name`.

        `patience` is the seconds after which a silent request is to be broken off.
        """
        clock = asyncio.get_running_loop().time
        patience = STALL_SECONDS
        attempts = 0
        failing_seconds = 0.0
        asked_seconds = 0.0
        while True:
            async with self._slots:
                while clock() < self._paused_until:
                    await asyncio.sleep(self._paused_until - clock())
                attempts += 1
                started = clock()
                self._traffic.requests += 1
                try:
                    result = await request(patience)
                except DataProviderError:
                    raise
                except Exception as raised:
                    error = raised
                else:
                    self._has_given_up = False
                    self._has_answered = True
                    return result

            if not failures.may_pass(error):
                raise failures.lasting(name, error, attempts, secrets)
            duration = clock() - started
            failing_seconds += min(duration, patience)  # the job may have been suspended
            if duration >= patience:
                patience *= 2
            asked_pause = failures.pause_asked_by(error)
            asked_seconds += asked_pause
            if failing_seconds > self._allowed_seconds(error) or asked_seconds > MAX_ASKED_SECONDS:
                self._has_given_up = True
                raise failures.lasting(name, error, attempts, secrets)

            self._paused_until = max(self._paused_until, clock() + asked_pause)
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** (attempts - 1))
            pause *= self._jitter.uniform(0.5, 1)
            # A long pause that was asked for counts as no more than the longest of our own.
            failing_seconds += max(pause, min(asked_pause, _LONGEST_PAUSE))
            self._traffic.retries += 1
            await asyncio.sleep(pause)

    def _allowed_seconds(self, error: Exception) -> float:
        if self._has_given_up:
            return -1
        if not self._has_answered and failures.is_unreachable(error):
            return _UNREACHABLE_SECONDS
        return GIVE_UP_SECONDS
