"""Every command takes Zarr stores, and `inspect` holds for any format."""

import json

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from dataprovider.cli import main
from tests.support import numbered, numbered_zarr, row_numbers, write_zarr

zarr = pytest.importorskip("zarr")

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("by_url", [False, True])
def test_inspect_tells_how_each_array_is_read(tmp_path, web, by_url):
    path = numbered_zarr(tmp_path / "a.zarr", 100, chunks=(5, 4), shards=(50, 4))
    write_zarr(path, dict(compressors=None), plain=np.arange(3))
    write_zarr(path, dict(filters=zarr.codecs.numcodecs.Delta(dtype="i8")), rare=np.arange(3))
    write_zarr(path, **{"meta/words": np.array(["a"], "T"), "novel": np.arange(3)})
    (path / "novel/zarr.json").write_text(
        (path / "novel/zarr.json").read_text().replace("zstd", "other")
    )
    if not by_url:
        (path / "meta/loop").symlink_to(path)

    output = run("inspect", web.url_of(path) if by_url else path)
    lines = {
        line.split()[0]: " ".join(line.split()[1:]) for line in output.splitlines()[2:] if line
    }
    assert lines.pop("x") == "(100, 4) int64 (5, 4) in shards of (50, 4) zstd direct decoding:"
    assert lines.pop("plain") == "(3,) int64 (3,) - " + (
        "ranged reads:" if by_url else "memory map:"
    )
    assert "numcodecs.delta+zstd zarr: only zarr itself" in lines.pop("rare")
    assert "text (1,) vlen-utf8+zstd direct decoding" in lines.pop("meta/words")
    assert "unreadable: 'novel' cannot be read: its codec 'other' is not known" in lines.pop(
        "novel"
    )
    assert not lines


def test_suggested_configs_work(tmp_path, suggested):
    for number in range(2):
        numbered_zarr(tmp_path / f"part{number}.zarr", 10, start=10 * number)
    assert row_numbers([suggested(tmp_path / "*.zarr")[1]]) == list(range(20))
    assert suggested(tmp_path / "part1.zarr/x")[1]["data"][0].tolist() == [40, 41, 42, 43]

    episodes = {f"episode_{number}/action": np.full((number + 2, 3), number) for number in range(3)}
    config, batch = suggested(write_zarr(tmp_path / "robot.zarr", zarr_format=2, **episodes))
    assert 'groups = "episode_*"' in config
    assert np.array_equal(batch["action"], np.concatenate(list(episodes.values())))
    assert (
        "one kind at a time"
        in suggested(tmp_path / "robot.zarr", numbered(tmp_path / "a.h5", 3))[0]
    )


def test_bench_preview_and_pack(tmp_path):
    path = numbered_zarr(tmp_path / "a.zarr", 100, chunks=(5, 4))
    figures = json.loads(run("bench", path, "--field", "x", "--seconds", 0.1, "--json"))
    assert figures["rows"] == 100 and figures["zarr"]["rows"] and figures["h5py"] is None

    run("preview", path, "--out", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "a.toml").write_text(run("inspect", "--config", path))
    run("pack", tmp_path / "a.toml", tmp_path / "packed.h5")
    with h5py.File(tmp_path / "packed.h5") as file:
        assert sorted(row_numbers([file])) == list(range(100))


def test_pack_does_not_give_an_hdf5_file_the_name_of_a_store(tmp_path):
    path = numbered_zarr(tmp_path / "a.zarr", 3)
    (config := tmp_path / "a.toml").write_text(run("inspect", "--config", path))
    result = CliRunner().invoke(main, ["pack", str(config), str(tmp_path / "out.zarr")])
    assert result.exit_code and "writes an HDF5 file" in result.output
    assert not (tmp_path / "out.zarr").exists()
