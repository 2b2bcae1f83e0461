import json
import socket

import pytest

from tests.support import example, output_of, python


@pytest.mark.needs("jax")
def test_a_jitted_step_compiles_once():
    lines = example("train_jax.py").splitlines()
    assert lines[:-1] == ["compiling"] and float(lines[-1].split()[-1]) < 0.3


@pytest.mark.needs("keras", "jax")
def test_the_keras_example_learns(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    last = example("train_keras.py").splitlines()[-1]
    assert last.startswith("2003 predictions") and float(last.split()[-1]) < 0.5


BACKENDS = [pytest.param(name, marks=pytest.mark.needs("keras", name)) for name in ("torch", "jax", "tensorflow")]


@pytest.mark.parametrize("backend", BACKENDS)
def test_keras_gets_every_row_once_and_in_order(monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    code = """
        import itertools, keras, numpy as np, dataprovider as dp

        class Seen(keras.metrics.Metric):
            def __init__(self):
                super().__init__(name="seen")
                self.counts = self.add_variable((95,), "zeros")
            def update_state(self, y, predicted, sample_weight=None):
                self.counts.assign_add(keras.ops.sum(keras.ops.one_hot(keras.ops.cast(y[:, 0], "int32"), 95), axis=0))
            def result(self):
                return keras.ops.sum(self.counts * keras.ops.arange(1.0, 96) ** 2)

        def digest(batches):
            return sum(float(((batch.n + 1) ** 2).sum()) for batch in batches)

        def model():
            inputs = [keras.Input((1,)), keras.Input((1,))]
            made = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(keras.layers.Add()(inputs)))
            made.compile(keras.optimizers.SGD(0.0), "mse", metrics=[Seen()])
            return made

        source = dp.ArraySource({"n": np.arange(95, dtype="f4")[:, None], "w": np.ones(95, "f4")})
        reference = dp.DataProvider(source, batch_size=10)
        stream = list(itertools.islice(reference.generate(), 30))
        everything = digest(stream[:10])

        test = dp.DataProvider(source, batch_size=40, shuffle=False)
        with dp.DataProvider(source, batch_size=10) as train, test:
            data, held, net = train.keras(["n", "n"], "n", "w"), test.keras(x=["n", "n"], y="n"), model()
            history = net.fit(data, epochs=3, validation_data=held, verbose=0).history
            assert len(data) == 10 and history["seen"] == history["val_seen"] == [everything] * 3
            assert train.epoch == 3 and train.statistics().rows_read < 95 * (3 + 2 * train.statistics().n_buckets + 1)
            assert model().evaluate(held, verbose=0)[1] == everything
            for _ in range(2):
                assert net.predict(test.keras(["n", "n"]), verbose=0).ravel().tolist() == list(range(0, 190, 2))

            train.set_epoch(0)
            history = model().fit(train.keras(["n", "n"], "n"), epochs=6, steps_per_epoch=5, verbose=0).history
            assert history["seen"] == [digest(stream[at : at + 5]) for at in range(0, 30, 5)]

            train.set_epoch(0)
            data = train.keras(["n", "n"], "n")
            short = [net.fit(data, steps_per_epoch=1, verbose=0).history["seen"][0] for _ in range(2)]
            assert short[0] == digest(stream[:1]) != short[1]
    """
    output_of(python(code))


@pytest.mark.parametrize("backend", BACKENDS)
def test_padded_fields_whose_first_batches_are_equally_wide(monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    code = """
        import keras, numpy as np, dataprovider as dp
        source = dp.DatasetSource([{"x": np.ones((1 + n // 4, 3), "f4")} for n in range(12)], ragged="pad")
        model = keras.Sequential([keras.Input((None, 3)), keras.layers.GlobalMaxPooling1D()])
        for process in (None, lambda batch: {"x": batch["x"]}):
            with dp.DataProvider(source, batch_size=2, shuffle=False, process_function=process) as provider:
                assert model.predict(provider.keras("x"), verbose=0).tolist() == [[1] * 3] * 12
    """
    output_of(python(code))


@pytest.mark.needs("keras", "jax")
@pytest.mark.parametrize("world_size", ["auto", "unset"])
def test_keras_under_jax_distributed_gives_each_process_its_own_rows(monkeypatch, world_size):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    code = """
        import json, sys, jax
        on_loopback = dict(cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1])
        jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), **on_loopback)
        import keras, numpy as np, dataprovider as dp
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        keras.utils.set_random_seed(0)
        seen = []
        options = dict(world_size="auto") if sys.argv[3] == "auto" else {}
        source = dp.ArraySource({"x": np.arange(40, dtype="f4")[:, None]})
        options["delivery_function"] = lambda batch: seen.append(batch.x) or batch
        with dp.DataProvider(source, batch_size=4, **options) as provider:
            assert len(provider) == (5 if "world_size" in options else 10)
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.0), "mse")
            model.fit(provider.keras("x", "x"), epochs=2, verbose=0)
            assert int(model.optimizer.iterations.value) == 10
        print(json.dumps(np.ravel(seen[-5:]).tolist()))
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jobs = [python(code, address, rank, world_size) for rank in range(2)]
    rows = [row for job in jobs for row in json.loads(output_of(job).splitlines()[-1])]
    assert sorted(rows) == list(range(40))
