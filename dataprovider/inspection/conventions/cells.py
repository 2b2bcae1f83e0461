"""The formats for single cells: AnnData, MuData, loom and 10x, and other sparse matrices."""

import posixpath
from collections.abc import Hashable
from dataclasses import replace

from dataprovider.errors import some
from dataprovider.formats.nodes import Dataset, Group, Node
from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.surveys import places_of, surveys_of
from dataprovider.samples.conventions import cells, names, sparse
from dataprovider.samples.field import Field

_SPARSE = set(sparse.MEMBERS)


def is_anndata(root: Group, tree: Tree) -> bool:
    return names.attribute(root, "encoding-type") == "anndata" or {"X", "obs"} <= tree.keys()


def is_mudata(root: Group, tree: Tree) -> bool:
    modalities = tree.get("mod", {}).values()
    has_anndata = any({"obs", "var"} <= modality.keys() for modality in modalities)
    return has_anndata or names.attribute(root, "encoding-type") == "MuData"


def is_loom(root: Group, tree: Tree) -> bool:
    return {"matrix", "col_attrs", "row_attrs"} <= tree.keys()


def is_10x(root: Group, tree: Tree) -> bool:
    return any(_SPARSE | {"barcodes"} <= branch.keys() for branch in tree.values())


def of_anndata(files: Files, tree: Tree) -> list[Choice]:
    """A sample is a row of `X`. A file without `X` has its data in layers or in embeddings."""
    matrices = ["X"]
    if "X" not in tree:
        matrices = [
            f"{group}/{name}" for group in ("layers", "obsm") for name in tree.get(group, ())
        ]
    choices = [Choice(f"a cell: a row of {name}", {name: Field(name)}) for name in matrices]
    return [_with_labels(choice, files.first, ["obs"]) for choice in choices]


def of_loom(files: Files, tree: Tree) -> list[Choice]:
    choice = Choice("a cell: a column of matrix", {"matrix": Field("matrix", sample_axis=1)})
    return [_with_labels(choice, files.first, ["col_attrs"])]


def of_mudata(files: Files, tree: Tree) -> list[Choice]:
    """Modalities share a sample only if they list the same cells in the same order."""
    root = files.first
    modalities = [f"mod/{name}" for name, branch in tree.get("mod", {}).items() if "X" in branch]
    if len(modalities) > 1 and root.attrs.get("axis") == 1:
        # These are sets of cells with the same genes.
        choice = Choice("a cell: a row of X in any modality", {"X": Field("X")}, modalities)
        return [_with_labels(choice, root[modalities[0]], ["obs"])]

    def cells_of(group: str) -> Hashable:
        frames = [files.format.open(path).child(f"{group}/obs") for path in files.paths]
        return tuple(map(_cell_names, frames))

    choices = []
    for cell_names, aligned in outline.grouped(modalities, cells_of).items():
        fields = {f"{modality}/X": Field(f"{modality}/X") for modality in aligned}
        frames = [f"{modality}/obs" for modality in aligned]
        if cells_of(".") == cell_names:
            frames.insert(0, "obs")
        choice = Choice(f"a cell: a row of {some(list(fields))}", fields)
        choices.append(_with_labels(choice, root, frames))
    if len(choices) > 1:
        doubt = "The modalities have other cells, or have them in another order."
        return [replace(choice, doubt=doubt) for choice in choices]
    return choices


def _cell_names(frame: Node | None) -> Hashable:
    """Return the index of `obs`. Where there is none, the result equals no other."""
    if isinstance(frame, Dataset) and frame.dtype.names:
        return tuple(names.as_names(frame.read(member=frame.dtype.names[0])))
    if isinstance(frame, Group):
        index = cells.values_of(frame.child(names.attribute(frame, "_index") or "_index"))
        if index is not None:
            return tuple(names.as_names(index.read()))
    return object()


def _with_labels(choice: Choice, root: Group, frames: list[str]) -> Choice:
    """Offer the columns of some frames, such as `obs`, as labels."""
    for frame_name in frames:
        frame = root.child(frame_name)
        if isinstance(frame, Dataset) and frame.dtype.names:
            # Before AnnData 0.7, a frame is records, and starts with the index.
            for member in frame.dtype.names[1:]:
                choice.label_candidates[member] = Field(frame_name, columns=member)
        elif isinstance(frame, Group):
            index_name = names.attribute(frame, "_index")
            for column in sorted(frame.names()):
                if column != index_name and not column.startswith("_"):
                    name = f"{frame_name}/{column}"
                    choice.label_candidates[name] = Field(name)
    return choice


def of_sparse_matrices(files: Files, tree: Tree) -> list[Choice]:
    """Return a choice for each sparse matrix, with the datasets that have a value for each row."""
    root = files.first
    choices: list[Choice] = []
    for name, branch in outline.branches(tree):
        if len(choices) == outline.MANY or not branch.keys() >= _SPARSE:
            continue
        if shape := sparse.shape_of(root[name]):
            row = "a cell" if "barcodes" in branch else "a row"
            choice = Choice(f"{row} of the sparse {name}", {name: Field(name)})
            choice.label_candidates = _beside(files, tree, name, n_rows=shape[0])
            choices.append(choice)
    return choices


def _beside(files: Files, tree: Tree, matrix: str, n_rows: int) -> dict[str, Field]:
    folder = posixpath.dirname(matrix)
    siblings = [name for name in outline.leaves(tree) if posixpath.dirname(name) == folder]
    first = places_of(files)[:1]
    surveys = surveys_of(files, first, siblings[: outline.MANY])
    return {survey.name: survey.as_field() for survey in surveys if survey.rows() == (n_rows,)}
