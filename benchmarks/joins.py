"""Five captions for each image, beside the same samples without a join, and beside a DataLoader.

Samples a second. Without a join, each caption has a copy of its image in the file.
"""

import h5py
import numpy as np

import dataprovider as dp
from benchmarks import data, harness

N_IMAGES = 3000
N_CAPTIONS = 5 * N_IMAGES
SHAPE = (96, 96, 3)
BATCH_SIZE = 256
LAYOUTS = {"contiguous": {}, "gzip": {"chunks": (8, *SHAPE), "compression": "gzip"}}


def captions_file(layout):
    def write(folder):
        images = data.rows(0, N_IMAGES, SHAPE)
        in_order = np.arange(N_CAPTIONS) // 5
        with h5py.File(folder / "captions.h5", "w") as file:
            file["text"] = np.array(
                [f"a photo of thing {row}" for row in range(N_CAPTIONS)], object
            )
            file["sorted"] = in_order
            file["scattered"] = np.random.default_rng(0).permutation(in_order)
            file.create_dataset("images", data=images, **LAYOUTS[layout])
            file.create_dataset("copies", data=images[in_order], **LAYOUTS[layout])

    path = data.made(f"captions-{layout}", write) / "captions.h5"
    data.warm([path])
    return path


def source_of(path, index):
    image = dp.Field("images", index=index) if index else "copies"
    return dp.H5Source(path, {"image": image, "text": "text"})


class Captions:
    """The usual dataset, which opens the file in each worker."""

    def __init__(self, path, index):
        self.path = path
        self.file = None
        with h5py.File(path) as file:
            self.image_rows = file[index][...]
            self.texts = file["text"].asstr()[...]

    def __len__(self):
        return N_CAPTIONS

    def __getitem__(self, row):
        if self.file is None:
            self.file = h5py.File(self.path)
            self.images = self.file["images"]
        return self.images[self.image_rows[row]], self.texts[row]


def within_the_cache():
    """Later epochs. The contenders take turns, and each figure is a median of nine."""
    figures = {}
    for layout in LAYOUTS:
        path = captions_file(layout)
        rates = {"no join": [], "sorted": [], "scattered": []}
        for _ in range(9):
            for name, of_contender in rates.items():
                source = source_of(path, None if name == "no join" else name)
                with dp.DataProvider(source, batch_size=BATCH_SIZE) as provider:
                    of_contender.append(harness.steady_rate(provider))
        figures[layout] = {name: float(np.median(turns)) for name, turns in rates.items()}
    return figures


def beyond_the_cache():
    """The images are 83 MB, and the shuffle window is a tenth of that."""
    path = captions_file("gzip")
    options = dict(batch_size=BATCH_SIZE, shuffle_window="8MiB")
    figures = {}
    for index in ("sorted", "scattered"):
        dataset = Captions(path, index)
        peers = harness.in_loaders("DataLoader", dataset, batch_size=BATCH_SIZE, shuffle=True)
        del peers["DataLoader, 0 workers"]
        figures[index] = harness.side_by_side(source_of(path, index), options, peers)
    return figures


if __name__ == "__main__":
    harness.main("joins", within_the_cache, beyond_the_cache)
