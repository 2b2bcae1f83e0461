"""`H5Source`: rows of HDF5 files."""

from dataprovider.files.access import FileAccess
from dataprovider.formats.format import Format
from dataprovider.sources.format_source import FormatSource


class H5Source(FormatSource):
    """Rows of HDF5 files.

    Args:
        path: A file, glob, folder or URL, or a list of them. Matches come in natural order.
        fields: A dataset name, a list of names, or `{output name: dataset name or Field}`.
        groups: A glob or a list of names. Each match counts as a file, and `fields` are relative to
            it.
        stride: Samples start only at multiples of this: a number, or one for each sample axis.
        concatenate: The files or groups are one series, so that windows cross from one to the next.
        segments: Cuts the rows into episodes, each of which counts as a group. It names a dataset
            with the end of each, or one that is true on each last row. `f(h5py file or group)` may
            give either.
        class_name: The class of every row.
        label: Instead of `class_name`, each row's class: a dataset name, a `Field`, an array over
            all stored rows, or `f(h5py file or group)` that gives one class, or one for each row.
        split: A share such as `(0, 0.9)`, or a list of shares. It is the same for every seed.
        split_by: `"row"` scatters the share over the data, `"file"` keeps files and groups whole,
            `"range"` takes a stretch of each, and a `Field` keeps rows with equal values together.
            Left out, it is `"row"`, and samples that overlap are refused.
        stratify: Each class of the `label` gives its share to the split.
        storage_options: Passed to fsspec, for URLs.
    """

    @staticmethod
    def format(access: FileAccess) -> Format:
        # Only workers need h5py, which a training job would take a while to import.
        from dataprovider.formats.hdf5.format import Hdf5Format

        return Hdf5Format(access)
