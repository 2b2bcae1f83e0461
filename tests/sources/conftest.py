import pytest

from dataprovider.sources.hdf5 import open_files


@pytest.fixture
def closed_files():
    """For tests that scan in their own process."""
    yield
    open_files.pool.clear()
