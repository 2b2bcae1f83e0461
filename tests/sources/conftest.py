import pytest

from dataprovider.sources.hdf5 import files


@pytest.fixture
def closed_files():
    """For tests that scan in their own process."""
    yield
    files.pool.clear()
