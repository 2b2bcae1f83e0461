"""Sparse matrices, as AnnData, h5sparse and 10x store them: a group with three flat arrays."""

from dataprovider.errors import DataError
from dataprovider.formats.nodes import Group, Node
from dataprovider.samples.conventions import names

MEMBERS = ("data", "indices", "indptr")


def shape_of(node: Node) -> tuple[int, int] | None:
    """Return the samples and the columns of a sparse matrix, or None for any other node."""
    if not isinstance(node, Group) or not all(name in node for name in MEMBERS):
        return None
    kind = names.attribute(node, "encoding-type") or names.attribute(node, "h5sparse_format")
    if kind in ("csc_matrix", "csc"):
        raise DataError(
            f"{node.where} is a sparse matrix that is stored by column (CSC), "
            "so each row is spread over "
            "all of it. Convert it with `adata.X = adata.X.tocsr()`, and write it again."
        )
    if kind in ("csr_matrix", "csr"):
        n_rows, n_columns = node.attrs["shape" if "shape" in node.attrs else "h5sparse_shape"]
        return int(n_rows), int(n_columns)
    if "shape" not in node:
        return None
    lengths = node["shape"].read()
    if "barcodes" in node or node["indptr"].shape[0] == lengths[1] + 1:
        n_genes, n_cells = lengths  # 10x has a cell in each column.
        return int(n_cells), int(n_genes)
    return None
