"""Try each usual layout in turn."""

from dataclasses import replace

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
    )
    if not choices:
        choices = parallel.choices_of(files)
    elif roles := parallel.roles_of(files):
        doubt = parallel.doubt_about(roles)
        one_after_another = [replace(choice, doubt=doubt, is_usual=False) for choice in choices]
        choices = [*parallel.choices_of(files), *one_after_another]
    return like_data.reconsidered(files, tree, choices)
