import pytest

from tests.cli.guessing import Folder


@pytest.fixture(params=[".h5", ".zarr"])
def folder(request, tmp_path):
    """A folder for HDF5 files, and then one for Zarr stores."""
    return Folder(tmp_path, request.param)


@pytest.fixture
def hdf5_folder(tmp_path):
    return Folder(tmp_path, ".h5")
