"""`dataprovider preview`, judged by what its figure holds."""

import sys

import imagecodecs
import numpy as np
import pytest
from click.testing import CliRunner

import dataprovider as dp
from dataprovider.cli import main
from dataprovider.cli.picture import figure, sample
from tests.support import cli, write

LABELS = np.repeat(["$cat_{", "dog"], 200)
IMAGES = np.random.default_rng(0).integers(256, size=(400, 3, 10, 12), dtype="u1")


def drawn(arrays, **options):
    with dp.DataProvider(
        dp.ArraySource(arrays, label=LABELS), batch_size=20, n_readers=0, **options
    ) as provider:
        taken = sample.take(provider)
    picture = figure.draw(taken, "title")
    picture.draw_without_rendering()
    return taken, [axes for band in picture.subfigs for axes in band.axes]


def test_images_are_shown_after_process_function_with_their_classes():
    def process(batch):
        return {
            "image": 255 - batch["image"][::-1],
            "row": batch["row"][::-1],
            "y": batch["class_index"][::-1],
        }

    taken, panels = drawn({"image": IMAGES, "row": np.arange(400)}, process_function=process)
    for axes, row in zip(panels[:16], taken.first.row, strict=False):
        assert np.array_equal(axes.images[0].get_array(), 255 - IMAGES[row].transpose(1, 2, 0))
        assert axes.get_title() == LABELS[row]


def test_series_are_lines_and_columns_are_histograms():
    series, columns = (
        np.arange(400 * 50.0).reshape(400, 50),
        np.random.default_rng(0).random((400, 2)),
    )
    columns[:100, 1] = np.nan
    taken, panels = drawn(
        {"series": series, "columns": columns, "text": LABELS, "same": np.full(400, 1e30)}
    )
    assert np.array_equal(panels[0].lines[0].get_ydata(), taken.first.series[0])
    assert [axes.patches[0].get_data().values.sum() for axes in panels[4:6]] == [400, 300]
    assert panels[5].texts[0].get_text() == "25.0% NaN or infinite"


def test_the_class_shares_make_a_poor_shuffle_visible():
    poor, good = (
        drawn({"x": np.arange(400)}, **own)[0].shares
        for own in [{"shuffle": False}, {"class_weights": "balanced"}]
    )
    assert poor.shares[0].tolist() == [1] * 10 + [0] * 10 and (good.shares == 0.5).all()


def test_the_command_writes_a_png(tmp_path):
    result = cli("preview", write(tmp_path / "a.h5", images=IMAGES, y=np.arange(400)), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert imagecodecs.png_decode((tmp_path / "preview.png").read_bytes()).std() > 10


@pytest.mark.parametrize(
    ("out", "words"), [("a.h5", "must name a .png"), ("a.png", "pip install matplotlib")]
)
def test_refusals(tmp_path, monkeypatch, out, words):
    if "matplotlib" in words:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = CliRunner().invoke(main, ["preview", "a.h5", "--out", str(tmp_path / out)])
    assert result.exit_code == 1 and words in result.output and not list(tmp_path.iterdir())
