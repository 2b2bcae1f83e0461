"""Tell test and validation data from training data, by the names of files, groups and datasets."""

import posixpath
from collections.abc import Sequence

from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.surveys import largest_of, places_of, surveys_of

# Among so many names, "train" and "test" are words like any other, as in a group for each word.
_VOCABULARY = 256


def training_files(files: Files) -> tuple[Files, list[str]]:
    """Return the files to train on, and the names of those that are held out."""
    names = files.short_names
    held_out = among(names)
    kept = [path for path, name in zip(files.given, names, strict=True) if name not in held_out]
    return files._replace(given=kept), [name for name in names if name in held_out]


def training_tree(tree: Tree) -> Tree:
    """Return a tree without the groups and datasets that are held out."""
    has_training = any(map(_is_training, outline.leaves(tree)))
    return _pruned(tree, has_training)


def _pruned(tree: Tree, has_training: bool) -> Tree:
    n_unsplit = sum(not words.has_any(name, words.TRAINING | words.HELD_OUT) for name in tree)
    held_out = among(list(tree), has_training) if n_unsplit < _VOCABULARY else set()
    kept = Tree()
    for name, branch in tree.items():
        if name in held_out:
            continue
        if not branch or _is_training(name):
            kept[name] = branch
        elif rest := _pruned(branch, has_training):
            kept[name] = rest
    return kept


def among(names: Sequence[str], has_training: bool = False) -> set[str]:
    """Return the names that stand for held-out data.

    A name such as `x_test` counts only if there is training data too: something that is named so,
    or a plain `x`. Otherwise it may be all that the user has.
    """
    candidates = set()
    for name in names:
        if _is_training(name):
            has_training = True
        elif words.has_any(name, words.HELD_OUT):
            candidates.add(name)
    if has_training or not candidates:
        return candidates

    plain = {tuple(words.words_of(name)) for name in names if name not in candidates}
    paired = set()
    for name in candidates:
        stem = _stem_of(name)
        if stem and stem in plain:
            paired.add(name)
    # By itself, "key_val" is more likely a value, and "std_dev" a deviation.
    if len(paired) == 1 and words.has_any(min(paired), frozenset({"val", "valid", "dev"})):
        return set()
    return paired


def only_mark_rows(files: Files, choice: Choice, held_out: Sequence[str]) -> bool:
    """Return whether some held-out datasets only say which rows are held out, as `test_idx` does.

    The choice then still has those rows. That is so unless its main dataset is named as training
    data, or has a held-out twin.
    """
    if not held_out or isinstance(choice.groups, list):
        return False
    places = places_of(files.only_first(), choice.groups)[:1]
    names = choice.own_datasets
    surveys = surveys_of(files, places, names)
    if not surveys:
        return False
    main_name = posixpath.join(places[0].group or "", largest_of(surveys).name)
    return not _is_training(main_name) and _stem_of(main_name) not in map(_stem_of, held_out)


def _stem_of(name: str) -> tuple[str, ...]:
    return tuple(word for word in words.words_of(name) if word not in words.HELD_OUT)


def _is_training(name: str) -> bool:
    return words.has_any(name, words.TRAINING)
