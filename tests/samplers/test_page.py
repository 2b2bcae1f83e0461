"""The examples of docs/samplers.md, each checked against the data that it reads."""

import numpy as np
import pytest

from tests.support import doc_blocks, joined, write

RNG = np.random.default_rng(0)
LENGTHS = RNG.lognormal(4, 1, 3000).clip(1, 5000).astype(int)
N_ATOMS = RNG.integers(3, 30, 2000)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("events.h5", jets=np.arange(8000), weight=np.arange(8000) % 2 * 2.0 + 1)
    write("faces.h5", images=np.arange(600), identity=np.arange(600) // 6)
    write("corpus.h5", tokens=np.arange(1, 3001).repeat(LENGTHS), starts=np.r_[0, LENGTHS.cumsum()])
    positions = np.ones((N_ATOMS.sum(), 3))
    write("molecules.h5", positions=positions, n_atoms=N_ATOMS, energy=np.arange(2000))
    blocks = doc_blocks("docs/samplers.md")

    def run_section(heading):
        names = {}
        (code,) = [code for title, code in blocks if title.startswith(heading)]
        exec(blocks[0][1] + code, names)
        return names

    return run_section


def test_event_weights(run):
    with run("Event")["provider"] as provider:
        jets = joined(provider, "jets")
    assert len(jets) == 8000 and (jets % 2).mean() == pytest.approx(0.75, abs=0.02)


def test_metric_learning(run):
    with run("Metric")["provider"] as provider:
        batches = list(provider)
    assert set(joined(batches, "images")) == set(range(600))
    for images, identities in batches:
        assert np.array_equal(images // 6, identities) and len(set(images)) == 32
        assert np.unique(identities, return_counts=True)[1].tolist() == [4] * 8


def test_a_token_budget(run):
    with run("A token")["provider"] as provider:
        batches = list(provider)
    assert max(batch.tokens.size for batch in batches) <= 16_384
    tokens = np.concatenate([batch.tokens.ravel() for batch in batches])
    assert np.array_equal(np.bincount(tokens)[1:], LENGTHS)


def test_molecules(run):
    with run("Molecules")["provider"] as provider:
        batches = list(provider)
    assert sorted(joined(batches, "energy")) == list(range(2000))
    n_atoms = [len(batch.positions) for batch in batches]
    assert max(n_atoms) <= 512 and np.mean(n_atoms) > 0.95 * 512


def test_getting_past_bad_rows(run, capsys):
    traces = np.ones((500, 8))
    traces[[3, 400]] = 0
    write("traces.h5", trace=traces)
    with pytest.warns(UserWarning, match="a trace is empty"):
        names = run("Getting past")
    assert names["n_rows"] == 498
    assert sorted(row for _, row, _ in names["provider"].bad_rows) == [3, 400]
    assert "traces.h5, row 400: process_function" in capsys.readouterr().out


@pytest.mark.needs("torch")
def test_samplers_of_ones_own(run):
    names = run("torch")
    with names["provider"] as provider, names["curriculum"] as curriculum:
        assert sorted(joined(provider, "jets")) == list(range(0, 1000, 3))
        for n_rows in (200, 400):
            assert len(curriculum) == n_rows // 50
            assert sorted(joined(curriculum, "jets")) == list(range(n_rows))
