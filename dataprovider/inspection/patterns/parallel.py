"""Files that hold different datasets of the same samples, such as `train_x.h5` and `train_y.h5`."""

from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice, named
from dataprovider.inspection.files import Files
from dataprovider.inspection.surveys import Place, largest_of, surveys_of

_MOST_FILES = 4


def choices_of(files: Files) -> list[Choice]:
    """Offer to read a few files side by side, if their largest datasets are equally long."""
    if not 1 < len(files.given) <= _MOST_FILES:
        return []
    fields = []
    lengths = set()
    for given, path in zip(files.given, files.paths, strict=True):
        names = outline.leaves(outline.tree_of(files.format, path))
        surveys = surveys_of(files, [Place(path)], names)
        if not surveys:
            return []
        length = largest_of(surveys).rows()
        lengths.add(length)
        file = None if path == files.paths[0] else given
        fields += [survey.as_field(file=file) for survey in surveys if survey.rows() == length]
    if len(lengths) > 1 or len(named(fields)) < len(fields) or lengths == {(0,)}:
        return []
    doubt = "The files share no dataset. Only their lengths say that their rows belong together."
    return [Choice("a row of each file", named(fields), doubt=doubt, is_usual=True)]
