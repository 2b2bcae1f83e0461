"""Files that hold different datasets of the same samples, such as `train_x.h5` and `train_y.h5`."""

from collections import Counter

from dataprovider.errors import some
from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice, named
from dataprovider.inspection.files import Files
from dataprovider.inspection.surveys import Place, largest_of, surveys_of

_MOST_FILES = 4
# These words name the sides of a sample, but among files more often name separate sets.
_ROLES = words.PAIRED - {"low", "high", "left", "right", "pre", "post", "before", "after"}


def choices_of(files: Files) -> list[Choice]:
    """Offer to read a few files side by side, if their largest datasets are equally long."""
    if not 1 < len(files.given) <= _MOST_FILES:
        return []
    fields = []
    lengths = set()
    roles = roles_of(files)
    by_role = {}
    for given, path in zip(files.given, files.paths, strict=True):
        names = outline.leaves(outline.tree_of(files.format, path))
        surveys = surveys_of(files, [Place(path)], names)
        if not surveys:
            return []
        length = largest_of(surveys).rows()
        lengths.add(length)
        file = None if path == files.paths[0] else given
        of_file = [survey.as_field(file=file) for survey in surveys if survey.rows() == length]
        fields += of_file
        by_role.update({f"{roles.get(path)}/{field.dataset}": field for field in of_file})
    if len(lengths) > 1 or lengths == {(0,)}:
        return []
    if len(named(fields)) < len(fields):
        if len(set(roles.values())) < len(files.given):
            return []
        return [Choice("a row of each file", by_role, doubt=doubt_about(roles), is_usual=True)]
    doubt = "The files share no dataset. Only their lengths say that their rows belong together."
    return [Choice("a row of each file", named(fields), doubt=doubt, is_usual=True)]


def roles_of(files: Files) -> dict[str, str]:
    """Return each file's role, if all names are like `images/1.h5` and `masks/1.h5`."""
    words_by_path = {}
    for path, short_name in zip(files.paths, files.short_names, strict=True):
        words_by_path[path] = set(words.words_of(short_name))
    in_all = set.intersection(*words_by_path.values())
    roles = {}
    for path, path_words in words_by_path.items():
        roles[path] = "_".join(sorted((path_words - in_all) & _ROLES))
    n_files_by_role = Counter(roles.values())
    if "" in n_files_by_role or len(set(n_files_by_role.values())) > 1:
        return {}
    return roles


def doubt_about(roles: dict[str, str]) -> str:
    names = some(sorted(set(roles.values())))
    return (
        f"The files are named as parts of the same samples: {names}. To read them side by side, "
        "give path the files of one part, and give the fields of the others their own file."
    )
