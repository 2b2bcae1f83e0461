"""Try each usual layout in turn."""

from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.patterns import families, groups, like_data, parallel, samples


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Return the ways to read some files. There are several if the layout leaves it open."""
    choices = (
        groups.choices_of(files, tree)
        or families.choices_of(files, tree)
        or samples.choices_of(files, None, list(outline.leaves(tree)))
        or parallel.choices_of(files)
    )
    return like_data.reconsidered(files, tree, choices)
