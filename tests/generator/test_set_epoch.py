"""`set_epoch` after a state was loaded."""

import pickle

import pytest

import dataprovider as dp
from tests.support import frozen


def provider(**options):
    source = dp.ArraySource({"x": range(10)}, label=[0, 1] * 5)
    return dp.DataProvider(source, **dict(batch_size=2, n_readers=0) | options)


def state_from_last_batch(**options):
    saving = provider(**options)
    return [saving.state_dict() for _ in saving][-1]


@pytest.mark.parametrize(
    "options", [{}, dict(class_weights="balanced"), dict(epoch_size=6), dict(wrap_examples=False)]
)
def test_a_loop_that_saves_its_epoch_resumes_from_every_batch(options):
    unbroken = provider(**options)
    batches = []
    checkpoints = []
    for epoch in range(3):
        unbroken.set_epoch(epoch)
        for batch in unbroken:
            batches.append(batch)
            checkpoints.append((epoch, unbroken.state_dict()))

    for n_done, (saved_epoch, state) in enumerate(checkpoints, 1):
        resumed = provider(**options)
        resumed.load_state_dict(state)
        rest = []
        for epoch in range(saved_epoch, 3):
            resumed.set_epoch(epoch)
            resumed.sampler.set_epoch(epoch)  # A second call changes nothing.
            rest += resumed
        assert frozen(rest) == frozen(batches[n_done:])


def test_only_one_loop_is_empty_also_in_a_copy_with_another_batch_size():
    resumed = provider(batch_size=5)
    state = state_from_last_batch()
    resumed.load_state_dict(state)
    resumed.set_epoch(0)
    assert (resumed.epoch, resumed.state_dict()["epoch"]) == (1, 1)
    for handle in (pickle.loads(pickle.dumps(resumed)), resumed):
        assert [len(list(handle)), len(list(handle)), handle.epoch] == [0, 2, 2]


def test_the_finished_epoch_is_forgotten_at_the_next_move():
    for move in (
        lambda handle: handle.set_epoch(1),
        lambda handle: handle.load_state_dict(state_from_last_batch()),
    ):
        resumed = provider()
        resumed.load_state_dict(state_from_last_batch())
        resumed.set_epoch(0)
        move(resumed)
        assert len(list(resumed)) == 5
        resumed.set_epoch(0)
        assert frozen(resumed) == frozen(provider())


def test_generate_ends_with_the_finished_epoch_only_if_it_does_not_wrap():
    for wrap_examples in (True, False):
        resumed = provider(wrap_examples=wrap_examples)
        resumed.load_state_dict(state_from_last_batch(wrap_examples=wrap_examples))
        resumed.set_epoch(0)
        assert (next(resumed.generate(), None) is not None) == wrap_examples
        assert resumed.epoch == 1


def test_the_name_of_the_calling_module_does_not_matter():
    handle = provider()
    handle.set_epoch(2)
    exec("handle.sampler.set_epoch(0)", {"__name__": "lightning.mine", "handle": handle})
    assert handle.epoch == 0
