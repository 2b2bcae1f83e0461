"""The names of genes in the formats for single cells, and the categoricals of older AnnData files.

AnnData has stored a categorical in three ways:

- From 0.8 on, it is a group with the datasets `codes` and `categories`.
- In 0.7, it is a dataset of codes, whose attribute `categories` refers to the categories.
- Before 0.7, `obs` and `var` are datasets of records. A member has the codes, and the dataset
  `uns/<member>_categories` has the categories.
"""

import posixpath
from typing import Any

import h5py

from dataprovider.sources.hdf5.heap_guard import guarded, read_attribute
from dataprovider.sources.hdf5.open_files import child

_OLD_FRAMES = ("obs", "var")
# loom prescribes no name for the genes. These are what loompy, Seurat, scanpy and others write.
_LOOM_GENE_NAMES = ("gene", "var_names", "gene_name", "gene_names", "genename", "gene_symbol", "symbol")
_LOOM_GENE_IDS = ("accession", "gene_id", "gene_ids", "geneid", "ensembl_id")


def values_of(node: Any) -> Any:
    """Return the dataset of one of AnnData's arrays, which may be a group with a mask beside it."""
    if isinstance(node, h5py.Group):
        return child(node, "values")
    return node


def older_categories_of(dataset: Any, member: str | None) -> Any:
    """Return the dataset of categories for codes that AnnData wrote before 0.8, or else None."""
    if member is None:
        if not h5py.h5a.exists(dataset.id, b"categories"):
            return None
        reference = dataset.attrs["categories"]
        return dataset.file[reference] if isinstance(reference, h5py.Reference) else None

    if not is_old_frame(dataset) or member not in dataset.dtype.names or dataset.dtype[member].kind not in "iu":
        return None
    categories = child(dataset.parent, f"uns/{member}_categories")
    return categories if isinstance(categories, h5py.Dataset) else None


def is_old_frame(dataset: Any) -> bool:
    """Return whether this may be `obs` or `var` of AnnData before 0.7."""
    return bool(dataset.dtype.names) and posixpath.basename(str(dataset.name)) in _OLD_FRAMES


def _owner_of(matrix: Any, main_name: str) -> Any:
    """Return the file or group that has `matrix` as its main matrix or as a layer, or else None."""
    folder, name = posixpath.split(str(matrix.name))
    if posixpath.basename(folder) == "layers":
        return matrix.parent.parent
    if name == main_name:
        return matrix.parent
    return None


def var_names_of(matrix: Any) -> Any:
    """Return the name of each column of AnnData's `X` or of a layer, to be read with `[()]`."""
    if posixpath.basename(str(matrix.name)) == "raw.X":  # before 0.7
        var = child(matrix.parent, "raw.var")
    elif (owner := _owner_of(matrix, "X")) is not None:
        var = child(owner, "var")
    else:
        return None

    if isinstance(var, h5py.Dataset) and var.dtype.names:
        return guarded(var).fields(var.dtype.names[0])
    if not isinstance(var, h5py.Group):
        return None
    index_name = read_attribute(var, "_index") if "_index" in var.attrs else "_index"
    if isinstance(index_name, bytes):
        index_name = index_name.decode(errors="surrogateescape")
    return values_of(child(var, str(index_name)))


def loom_genes_of(matrix: Any) -> Any:
    """Return the dataset with the name of each row of loom's `matrix` or of a layer, or else None."""
    owner = _owner_of(matrix, "matrix")
    attributes = None if owner is None else child(owner, "row_attrs")
    if not isinstance(attributes, h5py.Group) or not isinstance(matrix, h5py.Dataset):
        return None

    texts = {}
    for name in attributes:
        dataset = child(attributes, name)
        is_text = isinstance(dataset, h5py.Dataset) and h5py.check_string_dtype(dataset.dtype)
        if is_text and dataset.shape == matrix.shape[:1]:
            texts[name.lower()] = dataset
    for name in (*_LOOM_GENE_NAMES, *_LOOM_GENE_IDS, *texts):
        if name in texts:
            return texts[name]
    return None
