"""Each framework runs in a process of its own, so that its threads and settings stay out of the other tests."""

import importlib.util
import os

import pytest

from dataprovider import service
from tests.support import ROOT, example


@pytest.fixture(autouse=True)
def framework(request, tmp_path, monkeypatch, isolated):
    for marker in request.node.iter_markers("needs"):
        for name in marker.args:
            if not importlib.util.find_spec(name):
                required = os.environ.get("REQUIRE_FRAMEWORKS") and name != "tensorflow"  # it has a target of its own
                (pytest.fail if required else pytest.skip)(f"{name} is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'examples'}{os.pathsep}{ROOT}")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    example("jets.py")
    yield
    for name in service.running():
        service.stop(name)
