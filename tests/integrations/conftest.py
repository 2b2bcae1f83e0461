"""Each framework runs in a process of its own, so that its threads and settings stay out of the
other tests.
"""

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
                # it has a target of its own
                required = os.environ.get("REQUIRE_FRAMEWORKS") and name != "tensorflow"
                (pytest.fail if required else pytest.skip)(f"{name} is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'examples'}{os.pathsep}{ROOT}")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    example("jets.py")
    yield
    for name in service.running():
        service.stop(name)


@pytest.fixture
def local_ray(monkeypatch, tmp_path):
    # Without a cluster config, Ray asks the clouds' metadata addresses where it runs, even with
    # usage stats off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps the cluster on loopback
    # or the tests that run beside this one starve its workers
    monkeypatch.setenv("RAY_worker_niceness", "0")
