"""The names of genes in the formats for single cells, and the categoricals of older AnnData files.

AnnData has stored a categorical in three ways:

- From 0.8 on, it is a group with the datasets `codes` and `categories`.
- In 0.7, it is a dataset of codes, whose attribute `categories` refers to the categories.
- Before 0.7, `obs` and `var` are datasets of records. A member has the codes, and the dataset
  `uns/<member>_categories` has the categories.
"""

import posixpath

from dataprovider.array_types import Array
from dataprovider.formats.info import is_text
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.samples import values

_MAX_LOOM_ATTRIBUTES = 10_000
_OLD_FRAMES = ("obs", "var")
# loom prescribes no name for the genes. These are what loompy, Seurat, scanpy and others write.
_LOOM_GENE_NAMES = (
    "gene",
    "var_names",
    "gene_name",
    "gene_names",
    "genename",
    "gene_symbol",
    "symbol",
)
_LOOM_GENE_IDS = ("accession", "gene_id", "gene_ids", "geneid", "ensembl_id")


def values_of(node: Node | None) -> Dataset | None:
    """Return the dataset of one of AnnData's arrays, which may be a group with a mask beside it."""
    if isinstance(node, Group):
        node = node.child("values")
    return node if isinstance(node, Dataset) else None


def older_categories_of(dataset: Dataset, member: str | None) -> Dataset | None:
    """Return the dataset of categories for codes that AnnData wrote before 0.8, or else None."""
    categories = None
    if member is None:
        categories = dataset.attrs.get("categories")
    elif (
        is_old_frame(dataset)
        and member in (dataset.dtype.names or ())
        and dataset.dtype[member].kind in "iu"
    ):
        categories = dataset.parent.child(f"uns/{member}_categories")
    return categories if isinstance(categories, Dataset) else None


def is_old_frame(dataset: Dataset) -> bool:
    """Return whether this may be `obs` or `var` of AnnData before 0.7."""
    return bool(dataset.dtype.names) and posixpath.basename(dataset.stored_name) in _OLD_FRAMES


def _owner_of(matrix: Node, main_name: str) -> Group | None:
    """Return the file or group that has `matrix` as its main matrix or as a layer, or else None."""
    folder, name = posixpath.split(matrix.stored_name)
    if posixpath.basename(folder) == "layers":
        return matrix.parent.parent
    if name == main_name:
        return matrix.parent
    return None


def var_names_of(matrix: Node) -> Array | None:
    """Return the name of each column of AnnData's `X` or of a layer, or None."""
    if posixpath.basename(matrix.stored_name) == "raw.X":  # before 0.7
        var = matrix.parent.child("raw.var")
    elif (owner := _owner_of(matrix, "X")) is not None:
        var = owner.child("var")
    else:
        return None

    if isinstance(var, Dataset) and var.dtype.names:
        return var.read(member=var.dtype.names[0])
    if not isinstance(var, Group):
        return None
    index_name = values.text(var.attrs.get("_index", "_index"))
    index = values_of(var.child(str(index_name)))
    return None if index is None else index.read()


def loom_genes_of(matrix: Node) -> Dataset | None:
    """Return the dataset with the name of each row of loom's `matrix` or of a layer, or None."""
    owner = _owner_of(matrix, "matrix")
    attributes = None if owner is None else owner.child("row_attrs")
    if not isinstance(attributes, Group) or not isinstance(matrix, Dataset):
        return None

    texts = {}
    for name in attributes.first_names(_MAX_LOOM_ATTRIBUTES):
        dataset = attributes.child(name)
        if (
            isinstance(dataset, Dataset)
            and is_text(dataset.dtype)
            and dataset.shape == matrix.shape[:1]
        ):
            texts[name.lower()] = dataset
    for name in (*_LOOM_GENE_NAMES, *_LOOM_GENE_IDS, *texts):
        if name in texts:
            return texts[name]
    return None
