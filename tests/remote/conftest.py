import itertools
import os
import socket
from contextlib import ExitStack

import pytest

from tests.support import numbered
from tests.web_server import ScriptedServer


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Keep every request on this machine, whatever proxy or default host a library knows of."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", f"a test has asked for the host {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def serve():
    """A function that starts a `ScriptedServer`."""
    with ExitStack() as stack:
        yield lambda answer: stack.enter_context(ScriptedServer(answer))


@pytest.fixture
def h5_bytes(tmp_path):
    """A function that gives the bytes of a `numbered` file."""
    numbers = itertools.count()

    def make(*arguments, **options):
        return numbered(tmp_path / f"made-{next(numbers)}.bin", *arguments, **options).read_bytes()

    return make
