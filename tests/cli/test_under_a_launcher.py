"""The commands that only look at data work inside a job of several ranks, and see every row."""

import pytest
from click.testing import CliRunner

from dataprovider.cli import main
from dataprovider.cli.given import provider_for
from tests.support import numbered, row_numbers


@pytest.fixture(autouse=True)
def second_of_two_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


def test_bench_and_preview_read_every_row_unless_the_config_shards(tmp_path):
    path = numbered(tmp_path / "a.h5", 20)
    source = '[[sources]]\npath = "a.h5"\nfields = "x"'
    (tmp_path / "whole.toml").write_text(f"batch_size = 5\n{source}")
    (tmp_path / "shard.toml").write_text(f'batch_size = 5\nworld_size = "auto"\n{source}')

    def n_rows(given, fields=()):
        with provider_for(str(given), fields, n_readers=0) as provider:
            return len(row_numbers(list(provider)))

    assert n_rows(path) == n_rows(path, ["x"]) == n_rows(tmp_path / "whole.toml") == 20
    assert n_rows(tmp_path / "shard.toml") == 10


@pytest.mark.slow
def test_the_demo_runs():
    result = CliRunner().invoke(main, ["demo", "--epochs", "1"])
    assert result.exit_code == 0 and "37,500 held-out rows" in result.output, result.output
