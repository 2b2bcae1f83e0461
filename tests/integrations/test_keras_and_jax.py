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


@pytest.mark.needs("keras", "torch", "jax")
@pytest.mark.parametrize("backend", ["torch", "jax"])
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
    """
    output_of(python(code))
