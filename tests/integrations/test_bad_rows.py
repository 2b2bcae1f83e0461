"""`max_bad_rows` under the frameworks that read ahead, and with Ray."""

import pytest

from tests.integrations.test_keras_and_jax import BACKENDS
from tests.integrations.test_ray import run
from tests.support import output_of, python

COUNTING = """
        import numpy as np, pytest, dataprovider as dp

        def process(batch):
            if np.isin(batch["x"], (15, 25, 26, 45)).any():
                raise ValueError("no good")
            return batch

        def provider(limit):
            source = dp.ArraySource({"x": np.arange(100, dtype="f4")[:, None]})
            return dp.DataProvider(
                source, batch_size=10, shuffle=False, process_function=process, max_bad_rows=limit
            )
"""


@pytest.mark.needs("torch")
def test_a_batch_that_moves_to_a_device_ahead_does_not_count_yet():
    code = """
        with provider(3) as handle:
            seen = []
            with pytest.raises(dp.WorkerError, match="row 45"):
                for batch in handle.torch("meta"):
                    seen.append((len(batch.x), len(handle.bad_rows)))
            assert seen == [(10, 0), (9, 1), (8, 3), (10, 3)]
    """
    output_of(python(COUNTING + code))


@pytest.mark.parametrize("backend", BACKENDS)
def test_batches_that_keras_reads_ahead_do_not_count_yet(monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    code = """
        import keras

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        with provider(4) as handle:
            seen = []

            class Note(keras.callbacks.Callback):
                def on_train_batch_end(self, batch, logs=None):
                    seen.append(len(handle.bad_rows))

            model.fit(handle.keras("x", "x"), epochs=2, callbacks=[Note()], verbose=0)
            assert seen == [0, 1, 3, 3, 4, 4, 4, 4, 4, 4] * 2, seen
    """
    output_of(python(COUNTING + code))


@pytest.mark.needs("ray", "torch")
@pytest.mark.timeout(400)
def test_actors_find_the_same_bad_rows_as_readers(local_ray):
    run("""
        class Items:
            def __len__(self):
                return 50

            def __getitem__(self, index):
                if index in (7, 20):
                    raise ValueError("no such item")
                return {"n": index, "x": np.arange(1 + index % 7) + random.random()}

        def process(batch, rng):
            assert os.getpid() == job or ray.is_initialized()  # No reader runs this.
            batch["n"] += 100
            drawn = [rng.random(), random.random(), np.random.rand()]
            if np.isin(batch["n"], (108, 113)).any():
                raise ValueError("no good")
            return {**batch, "drawn": drawn}

        def provider(limit, **more):
            source = dp.DatasetSource(Items(), ragged="pad")
            options = dict(batch_size=10, shuffle=False, process_function=process)
            return dp.DataProvider(source, max_bad_rows=limit, **options, **more)

        job = os.getpid()
        with provider(4, n_readers=0) as local, provider(4).ray(1) as handle:
            assert frozen(handle) == frozen(local) and handle.bad_rows == local.bad_rows
            assert [row for _, row, _ in handle.bad_rows] == [7, 8, 13, 20]
        with provider(2).ray(1) as handle:
            batches = iter(handle)
            assert len(next(batches).n) == 8 and len(handle.bad_rows) == 2
            with pytest.raises(dp.WorkerError, match="row 13 "):
                next(batches)
        plain = dp.ArraySource({"n": np.arange(50)})
        with dp.DataProvider(plain, batch_size=50, process_function=process).ray(1) as handle:
            with pytest.raises(dp.WorkerError, match="(?s)no good.*max_bad_rows"):
                handle[0]
    """)
