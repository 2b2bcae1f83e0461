"""HDF5's references make no array, and are called by their name."""

import re

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import dataprovider as dp
from dataprovider.cli import main
from tests.support import everything


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(2)
        target = file["x"]
        file["objects"] = np.array([target.ref] * 2, h5py.ref_dtype)
        file["regions"] = np.array([target.regionref[:1]] * 2, h5py.regionref_dtype)
        file["records"] = np.array([(3, target.ref)] * 2, [("n", "i4"), ("to", h5py.ref_dtype)])
        target.attrs["to"] = target.ref
    return tmp_path / "a.h5"


@pytest.mark.parametrize(
    ("field", "kind"),
    [
        (dp.Field("objects"), "object"),
        (dp.Field("objects", sample_axis=None, ragged="pad"), "object"),
        (dp.Field("regions"), "region"),
        (dp.Field("records", columns="to"), "object"),
        (dp.Field("x", attribute="to"), "object"),
    ],
)
def test_references_are_refused(path, field, kind):
    for source in (dp.H5Source(path, field), dp.H5Source(path, "x", label=field)):
        with pytest.raises(dp.DataError, match=f"holds {kind} references"):
            everything(source)


def test_what_lies_beside_references_is_read(path, suggested):
    assert everything(dp.H5Source(path, dp.Field("records", columns="n"))).records.tolist() == [
        3,
        3,
    ]
    assert list(suggested(path)[1].keys()) == ["x"]


def test_inspect_names_references(path):
    output = CliRunner().invoke(main, ["inspect", str(path)]).output
    assert re.search(r"objects +\(2,\) +object references .* unreadable", output)
    assert re.search(r"regions +\(2,\) +region references .* unreadable", output)
    assert re.search(r"records .* h5py: .*references", output)
