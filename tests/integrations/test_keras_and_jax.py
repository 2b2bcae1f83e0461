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


BACKENDS = [
    pytest.param(name, marks=pytest.mark.needs("keras", name))
    for name in ("torch", "jax", "tensorflow")
]


@pytest.mark.parametrize("backend", BACKENDS)
def test_keras_gets_every_row_once_and_in_order(monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    code = """
        import itertools, keras, numpy as np, pytest, dataprovider as dp

        class Seen(keras.metrics.Metric):
            def __init__(self):
                super().__init__(name="seen")
                self.counts = self.add_variable((95,), "zeros")

            def update_state(self, y, predicted, sample_weight=None):
                self.counts.assign_add(
                    keras.ops.sum(keras.ops.one_hot(keras.ops.cast(y[:, 0], "int32"), 95), axis=0)
                )

            def result(self):
                return keras.ops.sum(self.counts * keras.ops.arange(1.0, 96) ** 2)

        def digest(batches):
            return sum(float(((batch.n + 1) ** 2).sum()) for batch in batches)

        def model():
            inputs = [keras.Input((1,)), keras.Input((1,))]
            made = keras.Model(
                inputs, keras.layers.Dense(1, kernel_initializer="ones")(keras.layers.Add()(inputs))
            )
            made.compile(keras.optimizers.SGD(0.0), "mse", metrics=[Seen()])
            return made

        source = dp.ArraySource({"n": np.arange(95, dtype="f4")[:, None], "w": np.ones(95, "f4")})
        reference = dp.DataProvider(source, batch_size=10)
        stream = list(itertools.islice(reference.generate(), 30))
        everything = digest(stream[:10])

        test = dp.DataProvider(source, batch_size=40, shuffle=False)
        with dp.DataProvider(source, batch_size=10) as train, test:
            data, held, net = (
                train.keras(["n", "n"], "n", "w"),
                test.keras(x=["n", "n"], y="n"),
                model(),
            )
            history = net.fit(data, epochs=3, validation_data=held, verbose=0).history
            assert len(data) == 10 and history["seen"] == history["val_seen"] == [everything] * 3
            assert train.epoch == 3 and train.statistics().rows_read < 95 * (
                3 + 2 * train.statistics().n_buckets + 1
            )
            assert model().evaluate(held, verbose=0)[1] == everything
            for _ in range(2):
                assert net.predict(test.keras(["n", "n"]), verbose=0).ravel().tolist() == list(
                    range(0, 190, 2)
                )

            train.set_epoch(0)
            history = (
                model()
                .fit(train.keras(["n", "n"], "n"), epochs=6, steps_per_epoch=5, verbose=0)
                .history
            )
            assert history["seen"] == [digest(stream[at : at + 5]) for at in range(0, 30, 5)]

            train.set_epoch(0)
            data = train.keras(["n", "n"], "n")
            short = [
                net.fit(data, steps_per_epoch=1, verbose=0).history["seen"][0] for _ in range(2)
            ]
            assert short[0] == digest(stream[:1]) != short[1]

        def sampled(sampler):
            provider = dp.DataProvider(source, batch_size=10, sampler=sampler, n_readers=0)
            return net.fit(provider.keras(["n", "n"], "n"), epochs=3, verbose=0).history["seen"]

        assert sampled(dp.GroupSampler(np.arange(95) % 3)) == [everything] * 3
        with pytest.raises(Exception, match="2 batches in epoch 0 and 3 in epoch 2"):
            sampled(lambda rng, epoch: range(19 + epoch))
    """
    output_of(python(code))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_state_counts_only_the_batches_that_keras_has_trained_on(monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    code = """
        import itertools, keras, numpy as np, pytest, dataprovider as dp

        if keras.config.backend() == "jax":
            import jax

            jax.default_backend = lambda: "gpu"  # there, Keras reads one batch ahead

        def provider():
            source = dp.ArraySource({"x": np.arange(40, dtype="f4")[:, None]})
            return dp.DataProvider(source, batch_size=4, n_readers=0)

        reference = provider()
        states = [reference.state_dict()]
        states += [reference.state_dict() for _ in itertools.islice(reference.generate(), 30)]

        def fit(train, steps_per_execution=1, fail_at=None, **options):
            saved = []

            class Saving(keras.callbacks.Callback):
                def on_train_begin(self, logs=None):
                    saved.append(train.state_dict())

                def on_train_batch_end(self, batch, logs=None):
                    saved.append(train.state_dict())
                    if batch == fail_at:
                        raise InterruptedError

            model = keras.Sequential([keras.layers.Dense(1)])  # Keras takes batches to build it
            model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=steps_per_execution)
            validation = provider().keras("x", "x")
            model.fit(
                train.keras("x", "x"),
                validation_data=validation,
                callbacks=[Saving()],
                verbose=0,
                **options,
            )
            return [states.index(state) for state in [*saved, train.state_dict()]]

        assert fit(provider(), epochs=2) == [*range(21), 20]
        assert fit(provider(), epochs=2, steps_per_execution=4) == [0, 4, 8, 10, 14, 18, 20, 20]

        train = provider()
        assert fit(train, epochs=2, steps_per_epoch=2) == [0, 1, 2, 3, 4, 4]
        assert np.array_equal(next(train.generate()).x, provider()[4].x)

        train = provider()
        with pytest.raises(InterruptedError):
            fit(train, fail_at=2)
        assert train.state_dict() == states[3]

        train = provider()
        train.load_state_dict(states[3])
        assert fit(train) == [*range(3, 14), 13]

        # Keras resumes by its count of epochs. That places only a handle without a position.
        assert fit(provider(), initial_epoch=1, epochs=2)[1:] == [*range(11, 21), 20]
        assert fit(provider(), initial_epoch=3, epochs=5, steps_per_epoch=2)[1:] == [
            7,
            8,
            9,
            10,
            10,
        ]
        assert fit(train, initial_epoch=7, epochs=8, steps_per_epoch=1)[1:] == [21, 21]
    """
    output_of(python(code))


@pytest.mark.needs("jax")
def test_jaxs_processes_count_once_its_back_end_has_started():
    code = """
        import jax, pytest, dataprovider as dp
        from jax._src import xla_bridge

        def provider(**options):
            return dp.DataProvider(
                dp.ArraySource({"x": range(40)}), batch_size=4, n_readers=0, **options
            )

        early = provider(world_size="auto")
        assert len(early) == 10 and not xla_bridge.backends_are_initialized()

        # A TPU pod answers like this, with no call of jax.distributed.initialize.
        jax.devices()
        jax.process_index, jax.process_count = lambda: 1, lambda: 2
        assert [batch.x.tolist() for batch in early] == [
            batch.x.tolist() for batch in provider(rank=1, world_size=2)
        ]
        with pytest.raises(dp.ConfigError, match="one of 2 ranks"):
            provider().start()

        import os

        jax.process_index, jax.process_count = lambda: 0, lambda: 1
        os.environ.update(RANK="3", WORLD_SIZE="5")
        assert len(provider(world_size="auto")) == 2
    """
    output_of(python(code))


@pytest.mark.parametrize("backend", BACKENDS)
def test_padded_fields_whose_first_batches_are_equally_wide(monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    code = """
        import keras, numpy as np, dataprovider as dp

        source = dp.DatasetSource(
            [{"x": np.ones((1 + n // 4, 3), "f4")} for n in range(12)], ragged="pad"
        )
        model = keras.Sequential([keras.Input((None, 3)), keras.layers.GlobalMaxPooling1D()])
        for process in (None, lambda batch: {"x": batch["x"]}):
            with dp.DataProvider(
                source, batch_size=2, shuffle=False, process_function=process
            ) as provider:
                assert model.predict(provider.keras("x"), verbose=0).tolist() == [[1] * 3] * 12
    """
    output_of(python(code))


@pytest.mark.needs("keras", "jax")
def test_keras_under_jax_distributed_gives_each_process_its_own_rows(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    code = """
        import json, sys, jax

        on_loopback = dict(
            cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1]
        )
        jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), **on_loopback)
        import keras, numpy as np, dataprovider as dp

        keras.distribution.set_distribution(keras.distribution.DataParallel())
        keras.utils.set_random_seed(0)
        seen = []
        options = dict(world_size="auto")
        source = dp.ArraySource({"x": np.arange(40, dtype="f4")[:, None]})
        options["delivery_function"] = lambda batch: seen.append(batch.x) or batch
        with dp.DataProvider(source, batch_size=4, **options) as provider:
            assert len(provider) == 5
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.0), "mse")
            model.fit(provider.keras("x", "x"), epochs=2, verbose=0)
            assert int(model.optimizer.iterations.value) == 10
        print(json.dumps(np.ravel(seen[-5:]).tolist()))
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jobs = [python(code, address, rank) for rank in range(2)]
    rows = [row for job in jobs for row in json.loads(output_of(job).splitlines()[-1])]
    assert sorted(rows) == list(range(40))
