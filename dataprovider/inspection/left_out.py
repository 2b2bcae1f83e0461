"""The datasets that a choice does not read."""

import fnmatch
import posixpath
from collections.abc import Callable

from dataprovider.files.paths import is_pattern
from dataprovider.formats.netcdf import RENAMED_PREFIX
from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.outline import Tree


def datasets_of(choice: Choice, tree: Tree) -> list[str]:
    """Return the name of each dataset that a choice leaves out."""
    is_read = _test_for(choice)
    return [name for name in outline.leaves(tree) if not is_read(name)]


def forms_of(choice: Choice, tree: Tree) -> list[str]:
    """Return the same, with a glob in the place of each family."""
    is_read = _test_for(choice)
    forms = [form for form, names in outline.summary(tree).items() if not is_read(names[0])]
    return [form.replace(RENAMED_PREFIX, "") for form in forms]


def _test_for(choice: Choice) -> Callable[[str], bool]:
    """Return a function that tells whether a choice reads a dataset, or a group above it."""
    names = [choice.segments]
    for field in choice.fields.values():
        names += field.names_in_file
    groups = choice.groups if isinstance(choice.groups, list) else [choice.groups or ""]
    read = {
        posixpath.normpath(posixpath.join("/", group, name)).replace("{}", "*")
        for group in groups
        for name in filter(None, names)
    }
    globs = list(filter(is_pattern, read))

    def is_read(name: str) -> bool:
        name = "/" + name.replace(RENAMED_PREFIX, "")
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in globs):
            return True
        while name != "/" and name not in read:
            name = posixpath.dirname(name)
        return name in read

    return is_read
