import gc
import os
import shutil
import tempfile

import psutil
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Give each test its own runtime and cache folders, and fail it if it leaves a process or a socket."""
    folder = tempfile.mkdtemp(prefix="dp-")
    runtime = os.path.join(folder, "run")
    monkeypatch.setenv("DATAPROVIDER_RUNTIME_DIR", runtime)
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.join(folder, "cache"))
    yield runtime
    if left := started_with(runtime):
        gc.collect()
        left = psutil.wait_procs(left, timeout=10)[1]
    left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    for process in left:
        process.kill()
    sockets = [name for name in os.listdir(runtime) if name.endswith(".sockets")] if os.path.isdir(runtime) else []
    shutil.rmtree(folder)
    assert not left and not sockets


def started_with(runtime):
    found = []
    for process in psutil.process_iter():
        try:
            if process.pid > 2 and "dataprovider" in process.cmdline():
                found += [process] if process.environ().get("DATAPROVIDER_RUNTIME_DIR") == runtime else []
        except psutil.Error:
            continue
    return found


@pytest.fixture(params=["queue", "zmq"])
def driver(request):
    return request.param
