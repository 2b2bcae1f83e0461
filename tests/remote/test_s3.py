"""s3fs against SeaweedFS on loopback. `make test-all` installs both."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import dataprovider as dp
from tests.support import ROOT, cli, doc_blocks, everything, frozen, numbered, row_numbers, write

WEED = shutil.which("weed", path=f"{ROOT / '.venv/s3/bin'}{os.pathsep}{os.environ['PATH']}")
KEYS = dict(key="dummy-key", secret="dummy-secret")
PORTS = [
    f"{role}.port{kind}" for role in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The server's options, which are in the environment too, and a file system with the bucket
    `archive`.
    """
    if not (WEED and importlib.util.find_spec("s3fs")):
        (pytest.fail if os.environ.get("REQUIRE_FRAMEWORKS") else pytest.skip)(
            "SeaweedFS or s3fs is not installed"
        )
    import s3fs

    with ExitStack() as stack:
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in PORTS
        }
    (folder := tmp_path / "server").mkdir()
    user = dict(
        name="test",
        credentials=[dict(accessKey=KEYS["key"], secretKey=KEYS["secret"])],
        actions=["Admin"],
    )
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": ".",
        "s3": "true",
        "s3.config": "users.json",
        **ports,
    }
    flags |= {
        "master.telemetry": "false",
        "s3.port.iceberg": 0,
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
    }
    flags |= {
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "volume.minFreeSpace": "10MiB",
    }
    options = dict(KEYS, endpoint_url=f"http://127.0.0.1:{ports['s3.port']}")
    for name, value in zip(
        ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL"], options.values(), strict=True
    ):
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    command = [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Start Seaweed S3 API Server" in line for line in server.stderr)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            system = s3fs.S3FileSystem(skip_instance_cache=True, **options)
            system.mkdir("archive")
            yield options, system
        finally:
            server.kill()


@pytest.mark.slow
def test_s3(s3, tmp_path, monkeypatch):
    """In one test, since the server takes seconds to start."""
    options, system = s3
    for n in (2, 10):
        path = numbered(
            tmp_path / f"part_{n}.h5",
            3000,
            64,
            start=3000 * (n > 2),
            chunks=(20, 64),
            compression="lzf",
        )
        system.put(str(path), f"archive/train/{path.name}")
    small = dict(batch_size=50, shuffle_window="1MiB")
    with dp.DataProvider([[tmp_path / "*.h5", "x"]], **small) as local:
        expected, state = frozen(local), local.state_dict()
    for url in ("s3://archive/train", "s3://archive/**/part_*.h5"):
        with dp.DataProvider(dp.H5Source(url, "x", storage_options=options), **small) as provider:
            assert (frozen(provider), provider.state_dict()) == (expected, state)
            assert provider.files == [
                "s3://archive/train/part_2.h5",
                "s3://archive/train/part_10.h5",
            ]
    assert "direct decoding" in cli("inspect", "s3://archive/train/part_2.h5").stdout

    signed = system.url("archive/train/part_2.h5")
    with dp.DataProvider([[signed, "x"]], **small) as provider:
        assert sorted(row_numbers(list(provider))) == list(range(3000)) and provider.files == [
            signed.split("?")[0]
        ]

    with pytest.raises(dp.DataError, match=r"s3://archive/absent\.h5 .*404"):
        everything([["s3://archive/absent.h5", "x"]])
    with pytest.raises(dp.DataError, match=r"part_2\.h5 .*403") as raised:
        everything(
            dp.H5Source(
                "s3://archive/train/part_2.h5", "x", storage_options=options | {"secret": "hunter2"}
            )
        )
    assert "hunter2" not in str(raised.value)

    with dp.DataProvider([["s3://archive/train/part_2.h5", "x"]], n_readers=0, **small) as provider:
        next(stream := provider.generate())
        system.put(str(tmp_path / "part_10.h5"), "archive/train/part_2.h5")
        with pytest.raises(dp.DataError, match=r"part_2\.h5 was replaced"):
            for batch in stream:
                assert max(row_numbers([batch])) < 3000

    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(300, 8, 8), dtype="u1")
    system.put(
        str(write(tmp_path / "a.hdf5", images=images, labels=np.arange(300) % 2)),
        "archive/scans/a.h5",
    )
    exec("\n".join(code for _, code in doc_blocks("docs/remote.md")), ran := {})
    assert ran["statistics"].bytes_fetched > images.nbytes and len(ran["images"]) == 300 % 256
