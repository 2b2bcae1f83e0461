"""The examples in the docstrings of the provider, its handles and its batches."""

import doctest

import pytest

import dataprovider as dp
from dataprovider import handle, provider
from dataprovider.generator import batch


@pytest.mark.parametrize("module", [handle, provider, batch], ids=lambda module: module.__name__)
def test_the_examples_run(module):
    sources = [dp.ArraySource({"x": range(9)}, class_name=name) for name in ("cat", "dog")]
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(module):
        with dp.DataProvider(sources, batch_size=4, class_weights="balanced", n_readers=0) as pets:
            test.globs = {"dp": dp, "provider": pets}
            runner.run(test)
    assert runner.tries and not runner.failures
