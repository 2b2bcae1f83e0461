"""The coordinator's event loop, on real pipes."""

import os
import signal

import pytest

from dataprovider.coordinator import loop


@pytest.fixture
def own(monkeypatch):
    for name in ("signal", "set_wakeup_fd"):
        monkeypatch.setattr(signal, name, lambda *_, **__: None)
    return loop.Loop()


@pytest.fixture
def pipes(own):
    """The writing ends of a pipe that is urgent and of one that can wait."""
    ends = {name: os.pipe() for name in ("urgent", "patient")}
    for name, (reader, _) in ends.items():
        own.watch(reader, lambda name=name: name, can_wait=name == "patient")
    yield [writer for _, writer in ends.values()]
    for fd in [*ends["urgent"], *ends["patient"]]:
        os.close(fd)


def test_what_can_wait_comes_along_with_what_cannot(own, pipes, monkeypatch):
    monkeypatch.setattr(loop, "_MAX_DELAY", 1000)
    for fd in pipes:
        os.write(fd, b".")
    assert {callback() for callback in own.wait(None, lazily=True)} == {"urgent", "patient"}


@pytest.mark.parametrize("timeout", [None, 0, 1000])
def test_what_can_wait_is_served_although_no_reader_answers(own, pipes, timeout):
    os.write(pipes[1], b".")
    assert [callback() for callback in own.wait(timeout, lazily=True)] == ["patient"]
