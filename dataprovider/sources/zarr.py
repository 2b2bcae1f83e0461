"""`ZarrSource`: rows of Zarr stores."""

import glob
import os
import re

from dataprovider.files import urls
from dataprovider.formats.zarr.format import ZarrFormat
from dataprovider.formats.zarr.hierarchy import DOCUMENTS, is_zipped
from dataprovider.sources.format_source import FormatSource

_STORE = re.compile(r"\.zarr(\.zip)?/*$", re.I)
_WITHIN_A_STORE = re.compile(r"\.zarr/([^.]*)$", re.I)


class ZarrSource(FormatSource):
    """Rows of Zarr stores: version 2 or 3, sharded or not, with the conventions of xarray and
    AnnData.

    It needs the extra `zarr`. A store counts as one file, and its arrays as datasets. A store that
    is only an array has the one dataset `"data"`.

    Args:
        path: A store, a glob, a folder of stores or a URL, or a list of them. A store may be a
            `.zarr.zip`.
        fields: An array's name, a list of names, or `{output name: array's name or Field}`.
        groups: A glob or a list of names. Each match counts as a file, and `fields` are relative to
            it.
        stride: Samples start only at multiples of this: a number, or one for each sample axis.
        concatenate: The stores or groups are one series, so that windows cross from one to the
            next.
        segments: Cuts the rows into episodes, each of which counts as a group. It names a dataset
            with the end of each, or one that is true on each last row. `f(zarr group)` may
            give either.
        class_name: The class of every row.
        label: Instead of `class_name`, each row's class: an array's name, a `Field`, an array over
            all stored rows, or `f(zarr group)` that gives one class, or one for each row.
        split: A share such as `(0, 0.9)`, or a list of shares. It is the same for every seed.
        split_by: `"row"`, `"file"`, `"range"` or a `Field`, as for `H5Source`.
        stratify: Each class of the `label` gives its share to the split.
        storage_options: Passed to fsspec, for URLs.

    Example:
        fields = {"past": Field("t2m", window=3, step=6)}
        train = ZarrSource("era5.zarr", fields, split=(0, 0.8), split_by="range")
    """

    format = ZarrFormat

    @property
    def scan_cached(self) -> bool:  # type: ignore[override]
        """No stamp shows that all chunks are the same as in an earlier run."""
        return False

    @property
    def _has_urls(self) -> bool:
        """The members of a local zip archive are read as URLs too."""
        return super()._has_urls or any(map(_may_mean_archives, self._given_paths()))


def _may_mean_archives(path: str) -> bool:
    if is_zarr(path):
        return is_zipped(path)
    pattern = os.path.join(glob.escape(path), "*") if os.path.isdir(path) else path
    return is_zipped(path) or any(map(is_zipped, glob.iglob(pattern)))


def is_zarr(path: str) -> bool:
    """Return whether a path or a glob seems to mean Zarr stores, or a group or an array in them."""
    name = urls.plain_path(path)
    if urls.is_url(path) and not name:  # the root of an archive, as in `zip://::a.zarr.zip`
        name = urls.plain_path(urls.pieces_of(path).chain.removeprefix("::"))
    if _STORE.search(name) or _WITHIN_A_STORE.search(name):
        return True
    return any(os.path.isfile(os.path.join(path, document)) for document in DOCUMENTS)
