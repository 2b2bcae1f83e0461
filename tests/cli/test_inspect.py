import re

import h5py
import numpy as np
import pytest

import dataprovider as dp
from tests.support import cli, write


def test_each_dataset_gets_its_read_path_and_warnings(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["plain\x1b[2J"] = np.zeros((5, 3), "f4")
        file.create_dataset("group/packed", data=np.zeros((5000, 3)), chunks=(2, 3), compression="gzip", shuffle=True)
        file.create_dataset("long", (480_000, 64, 64, 3), "u1", chunks=(15_000, 4, 4, 1), compression="gzip")[
            0, 0, 0, 0
        ] = 1
        file["words"], file["broken"] = ["a", "b"], h5py.SoftLink("/nowhere")
    (tmp_path / "b.h5").write_text("no")
    result = cli("inspect", tmp_path / "a.h5", tmp_path / "b.h5")
    for line in (
        r"plain\\x1b\[2J +\(5, 3\) +float32 .* memory map: it is contiguous",
        r"group/packed +\(5000, 3\) +float64 +\(2, 3\) +shuffle\+gzip +direct decoding",
        r"words .* text .* h5py: its rows vary",
        r"broken .* unreadable.*does not exist",
        r"Warning: long: Its chunks span 15,000 rows",
        r"Warning: group/packed: Its chunks hold only 48 B",
    ):
        assert re.search(line, result.stdout), line
    assert result.returncode == 1 and "b.h5 is not an HDF5 file" in result.stderr


@pytest.mark.parametrize(
    ("files", "n_rows", "fields"),
    [
        ([{'im"é😀\\': np.zeros((9, 8)), "y": np.zeros(9), "edges": np.zeros(3), "n": 1}], 9, ['im"é😀\\', "y"]),
        ([{"x": np.zeros((2, 3), "f4")}, {"x": np.zeros((4, 5))}], 6, ["x", "x_length"]),
        ([{f"data/demo_{n}/{name}": np.zeros(n + 1) for n in range(3) for name in "ab"}], 6, ["a", "b"]),
        ([{f"traces/{n}": np.zeros((6, 3)) for n in range(20)}], 20, ["x"]),
    ],
)
def test_the_printed_config_works_as_it_is(tmp_path, files, n_rows, fields):
    names = [write(tmp_path / f"[{index}] é.h5", **datasets).name for index, datasets in enumerate(files)]
    (tmp_path / "elsewhere").mkdir()
    (config := tmp_path / "elsewhere/c.toml").write_text(cli("inspect", "--config", *names, cwd=tmp_path).stdout)
    (batch,) = dp.DataProvider.from_config(config)
    assert len(batch[0]) == n_rows and list(batch._asdict()) == fields
