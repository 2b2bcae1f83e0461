"""`dataprovider demo`: write a small data set, and train a classifier on it."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np

from dataprovider.provider import DataProvider
from dataprovider.sources.hdf5 import H5Source
from dataprovider.writing.writer import H5Writer

_ROWS = {"electron": 300_000, "muon": 60_000, "pion": 15_000}
_FEATURES = 16
_LEARNING_RATE = 0.1


@click.command()
@click.option("--epochs", default=5, show_default=True, type=click.IntRange(1))
def demo(epochs: int) -> None:
    """Train a small NumPy classifier through a provider, on generated data."""
    from tqdm import tqdm

    with tempfile.TemporaryDirectory(prefix="dataprovider-demo-") as folder:
        paths = _write(Path(folder))
        click.echo(
            "Wrote one HDF5 file for each class: "
            f"{', '.join(f'{n:,} {name}s' for name, n in _ROWS.items())}."
        )

        def sources(split: tuple[float, float]) -> list[H5Source]:
            return [
                H5Source(path, "x", class_name=name, split=split) for name, path in paths.items()
            ]

        weights, bias = (
            np.zeros((_FEATURES, len(_ROWS)), np.float32),
            np.zeros(len(_ROWS), np.float32),
        )
        train = DataProvider(
            sources((0, 0.9)),
            batch_size=1024,
            class_weights="balanced",
            make_one_hot=True,
            world_size=1,
        )
        with train:
            rows, started = 0, time.perf_counter()
            with tqdm(
                total=epochs * len(train), desc="Training on balanced batches", unit=" batches"
            ) as bar:
                for _ in range(epochs):
                    for x, one_hot in train:
                        scores = x @ weights + bias
                        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
                        error = (odds / odds.sum(axis=1, keepdims=True) - one_hot) / len(x)
                        weights -= _LEARNING_RATE * (x.T @ error)
                        bias -= _LEARNING_RATE * error.sum(axis=0)
                        rows += len(x)
                        bar.update()
            seconds = time.perf_counter() - started
        held_out = DataProvider(
            sources((0.9, 1)), batch_size=4096, shuffle=False, make_class_index=True, world_size=1
        )
        with held_out:
            right = sum(
                int(((x @ weights + bias).argmax(axis=1) == truth).sum()) for x, truth in held_out
            )
            click.echo(
                f"Accuracy on {held_out.n_rows:,} held-out rows: {right / held_out.n_rows:.1%}"
            )
        click.echo(f"Speed, training included: {rows / seconds:,.0f} rows a second")


def _write(folder: Path) -> dict[str, Path]:
    rng, paths = np.random.default_rng(0), {name: folder / f"{name}.h5" for name in _ROWS}
    for name, count in _ROWS.items():
        x = rng.standard_normal((count, _FEATURES), np.float32) + rng.standard_normal(
            _FEATURES, np.float32
        )
        H5Writer(paths[name]).write([{"x": x}])
    return paths
