"""Ranks with providers of their own agree on each epoch's snapshot of a store."""

import numpy as np
import pytest

import dataprovider as dp
from tests.support import joined, output_of, python


def add(store, start, stop):
    store.add("set", {"n": np.arange(start, stop)})


def ranks_of(store, world_size=2, split=None, **options):
    options = dict(batch_size=10, n_readers=0, world_size=world_size) | options
    return [
        dp.DataProvider(store.source("set", split=split), rank=rank, **options)
        for rank in range(world_size)
    ]


def numbers(*epochs):
    return sorted(np.concatenate([joined(list(batches), "n") for batches in epochs]).tolist())


def begun(provider):
    """An epoch whose snapshot has been taken."""
    batches = iter(provider)
    first = next(batches)
    return (batch for part in ([first], batches) for batch in part)


@pytest.mark.parametrize("n_readers", [0, 1])
def test_an_add_between_the_ranks_waits_for_the_next_epoch(n_readers):
    add(store := dp.SampleStore(), 0, 100)
    ranks = ranks_of(store, 3, n_readers=n_readers)
    for epoch in range(3):
        size = store.count("set")
        epochs = []
        for rank in np.roll(range(3), epoch):
            assert ranks[rank].n_rows == size
            epochs.append(begun(ranks[rank]))
            add(store, store.count("set"), store.count("set") + 7)
        assert numbers(*epochs) == list(range(size))
    for rank in ranks:
        rank.stop()


@pytest.mark.parametrize("change", ["replace", "clear"])
def test_the_samples_wait_for_a_rank_that_is_epochs_behind(change):
    add(store := dp.SampleStore(capacity=100), 0, 100)
    fast, slow = ranks_of(store)
    first_epoch = list(fast)
    for epoch in range(1, 5):
        if change == "clear":
            store.clear()
        add(store, 1000 * epoch, 1000 * epoch + 1000)
        list(fast)
    assert numbers(first_epoch, slow) == list(range(100))


def test_a_rank_may_have_finished_before_the_next_one_starts():
    add(store := dp.SampleStore(), 0, 100)
    early, late = ranks_of(store)
    with early:
        batches = list(early)
    add(store, 100, 140)
    assert numbers(batches, late) == list(range(100))


def test_a_new_job_and_an_epoch_that_starts_again_get_the_newest_samples():
    add(store := dp.SampleStore(), 0, 100)
    earlier = ranks_of(store)
    assert numbers(*earlier) == list(range(100))
    add(store, 100, 120)
    later = ranks_of(store)
    assert numbers(*reversed(later)) == list(range(120))
    add(store, 120, 140)
    for rank in later:
        rank.set_epoch(0)
    first = begun(later[0])
    add(store, 140, 160)
    assert numbers(first, later[1]) == list(range(140))


def test_training_and_validation_each_have_their_own_agreement():
    add(store := dp.SampleStore(), 0, 100)
    training, validation = ranks_of(store, split=(0, 0.5)), ranks_of(store, split=(0.5, 1))
    epochs = [begun(training[0]), begun(validation[0])]
    add(store, 100, 200)
    assert numbers(*epochs, training[1], validation[1]) == list(range(100))


RANK = """
    import sys, dataprovider as dp

    source = dp.SampleStore(sys.argv[1]).source("set")
    provider = dp.DataProvider(
        source, batch_size=1000, n_readers=0, rank=int(sys.argv[2]), world_size=2
    )
    print(len(next(iter(provider)).n), flush=True)
    sys.stdin.read()
"""


def test_other_processes_agree_for_as_long_as_one_of_them_runs(tmp_path):
    add(store := dp.SampleStore(tmp_path), 0, 100)
    with python(RANK, tmp_path, 0) as first:
        assert first.stdout.readline() == "50\n"
        add(store, 100, 200)
        for rank in (1, 0):  # the second is rank 0 again, as under tensor parallelism
            assert output_of(python(RANK, tmp_path, rank)).strip() == "50"
        first.kill()
    assert numbers(*reversed(ranks_of(store, batch_size=1000))) == list(range(200))
