"""OME-Zarr. A store holds one image, at several resolutions of which the first is the finest."""

from dataprovider.formats.nodes import Group
from dataprovider.inspection.choices import Choice, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.patterns import pictures, samples
from dataprovider.inspection.surveys import places_of, surveys_of


def is_multiscale(root: Group, tree: Tree) -> bool:
    return _finest_level(root) in tree


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Offer the finest level only. Its first axis is time, the channels or the depth."""
    surveys = surveys_of(files, places_of(files), [_finest_level(files.first)])
    if not surveys:
        return []
    return usual_first([pictures.patches(surveys[0], surveys), samples.whole(surveys)])


def _finest_level(root: Group) -> str:
    """Return the name of that array, or "" if the attributes name none."""
    try:
        # Since version 0.5, the description lies within the attribute `ome`.
        description = root.attrs.get("ome", root.attrs)
        return str(description["multiscales"][0]["datasets"][0]["path"])
    except (LookupError, TypeError):
        return ""
