"""The weights of a trained model. Such a file has matrices, but no samples."""

import re

from dataprovider.errors import ConfigError, some
from dataprovider.formats.nodes import Group
from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree

_ATTRIBUTES_OF_KERAS = ("layer_names", "layer_names0", "nb_layers")
_PARAMETER = re.compile(
    r"""
    (.+/)?vars/\d+                        # Keras 3
    | (data|diff)/[^/]+/\d                # Caffe
    | .+[./](weight|kernel|bias|running_mean|running_var|num_batches_tracked)(:0)?
    """,
    re.VERBOSE,
)
# A dataset called `weight` alone may hold the weights of events, and `data/a/0` may be a sample.
_ONLY_IN_A_MODEL = re.compile(r".*vars/\d+|data/(conv|fc|ip)\d[^/]*/0|.+[./]bias(:0)?")


def is_weights(root: Group, tree: Tree) -> bool:
    """Return whether a file holds a model's weights, and nothing else that could be data."""
    if tree.keys() - {"optimizer_weights"} == {"model_weights"}:
        return True
    if any(attribute in root.attrs for attribute in _ATTRIBUTES_OF_KERAS):
        # A file of activations may list its layers too. It has one dataset for each.
        return not tree or any(tree.values())
    names = list(outline.leaves(tree))
    # An empty group, such as the `vars` of a layer without weights, is a leaf as well.
    names = [name for name in names if not name.endswith("vars")]
    return all(map(_PARAMETER.fullmatch, names)) and any(map(_ONLY_IN_A_MODEL.fullmatch, names))


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    raise ConfigError(
        f"{some(files.paths, 1)} holds the weights of a model, so it has no samples. "
        "Give the files that the model is trained on."
    )
