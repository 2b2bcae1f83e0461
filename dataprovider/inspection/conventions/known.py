"""The conventions that `inspect` knows."""

from collections.abc import Callable
from typing import NamedTuple

from dataprovider.formats.nodes import Group
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.conventions import (
    cells,
    frames,
    matlab,
    multiscales,
    netcdf,
    nexus,
    nwb,
    weights,
)
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree


class Convention(NamedTuple):
    """A way to lay out data in a file.

    Attributes:
        name: What people call it.
        recognises: Says whether a file follows it, given the file's root and its names.
        choices_of: Gives the ways to read such files, given the names in the first. With none, the
            files are treated like those of no convention.
        has_pairs: Whether one file may hold both training data and held-out data, told apart by
            their names. `choices_of` then gets only the names of the training data.
        has_samples: Whether such files hold samples at all. If not, `choices_of` raises.
    """

    name: str
    recognises: Callable[[Group, Tree], bool]
    choices_of: Callable[[Files, Tree], list[Choice]]
    has_pairs: bool = False
    has_samples: bool = True


_CONVENTIONS = (
    Convention("MATLAB", matlab.is_matlab, matlab.choices_of, has_pairs=True),
    Convention("a model's weights", weights.is_weights, weights.choices_of, has_samples=False),
    Convention("OME-Zarr", multiscales.is_multiscale, multiscales.choices_of),
    Convention("NWB", nwb.is_nwb, nwb.choices_of),
    Convention("MuData", cells.is_mudata, cells.of_mudata),
    Convention("AnnData", cells.is_anndata, cells.of_anndata),
    Convention("loom", cells.is_loom, cells.of_loom),
    Convention("10x", cells.is_10x, cells.of_sparse_matrices),
    Convention("pandas", frames.has_frames, frames.choices_of, has_pairs=True),
    Convention("NeXus", nexus.is_nexus, nexus.choices_of, has_pairs=True),
    Convention("netCDF", netcdf.is_netcdf, netcdf.choices_of),
    Convention("xarray", netcdf.is_xarray, netcdf.choices_of),
)


def convention_of(root: Group, tree: Tree) -> Convention | None:
    """Return the convention that a file follows, if any."""
    for convention in _CONVENTIONS:
        if convention.recognises(root, tree):
            return convention
    return None
