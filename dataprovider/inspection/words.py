"""What the names of files, groups and datasets say about their contents.

Shapes alone can agree by chance. So a guess that rests on shapes also needs a name that fits.
"""

import posixpath
import re


def _set_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRAINING = _set_of("train training trainval trn")
HELD_OUT = _set_of("val valid validation dev test testing tst eval holdout heldout")

BLOCK = _set_of(
    "block blocks batch batches chunk chunks part parts shard shards bucket buckets partition fold"
)
"""A numbered piece of a larger set of rows."""

EPISODE = _set_of(
    "episode episodes ep demo demos traj trajs trajectory trajectories rollout rollouts"
)

COLUMN = _set_of(
    "ch chan channel col column feature feat f var pc dim axis lead band sensor cam camera view "
    "layer level scale joint jet lepton"
)
"""A numbered part of one sample."""

PAIRED = _set_of(
    "left right input inputs output outputs source target targets obs next lr hr low high noisy "
    "clean real imag before after pre post x y raw rgb depth ir vis image images img mask masks "
    "label labels seg gt flow"
)
"""One of two sides of the same sample."""

CLASS_NAME = _set_of(
    "signal background sig bkg positive positives negative negatives pos neg normal abnormal "
    "anomaly anomalies anomalous real fake benign malignant"
)

ABOUT_CLASSES = _set_of("class classes label labels category categories hist histogram bin bins")

STATISTIC = _set_of(
    "mean means std stds min max stats statistics center centers centre centres centroid centroids "
    "basis components bounds limits range norm normalization weight weights params"
)

_LABEL = _set_of("label labels class classes category categories diagnosis celltype")
_TARGET = _set_of("y target targets")
_FILLERS = (
    TRAINING | HELD_OUT | _set_of("set data true all id ids idx index indices onehot one hot")
)
_NOT_THE_TRUTH = _set_of(
    "pred predicted prediction pseudo cluster kmeans leiden louvain split fold batch domain"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Such as "Xtrain" and "testset", in which nothing marks where a word ends.
_RUN_TOGETHER = re.compile(r"(x|y)?(train|test|valid|val)(x|y|set|data|labels?|images?)?")
# In `X_tr` and `Xte`. By themselves, `TR` and `TE` are the times of an MRI sequence.
_SHORT_SPLITS = {"tr": "train", "va": "val", "te": "test"}
_SHORT_SPLIT = re.compile(r"\b([xy]|data|images?|labels?)_?(tr|va|te)\b", re.I)


def words_of(name: str) -> list[str]:
    """Split a name or a path into words in lower case, and drop its numbers.

    >>> words_of("data/Xtrain_2/imageSet")
    ['data', 'x', 'train', 'image', 'set']
    """
    name = _SHORT_SPLIT.sub(lambda match: f"{match[1]}_{_SHORT_SPLITS[match[2].lower()]}", name)
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name)):
        if pieces := _RUN_TOGETHER.fullmatch(word):
            words += filter(None, pieces.groups())
        else:
            words.append(word)
    return words


def last_words_of(name: str) -> list[str]:
    """Return the words of a dataset's own name, without those of the groups above it."""
    return words_of(posixpath.basename(name))


def has_any(name: str, wanted: frozenset[str]) -> bool:
    return not wanted.isdisjoint(words_of(name))


def says_label(name: str) -> bool:
    """Return whether a name such as `train_labels` or `cell_type` promises classes."""
    words = _telling_words(name)
    if not words or words[0] in ("n", "num", "list") or "per" in words:
        return False
    return words[-1] in _LABEL or words[-2:] == ["cell", "type"]


def says_target(name: str) -> bool:
    """Return whether a name promises what a model should predict, be it classes or numbers."""
    if says_label(name):
        return True
    words = _telling_words(name)
    return len(words) == 1 and words[0] in _TARGET


def says_true_target(name: str) -> bool:
    """Return whether a name promises a target, unlike `predicted_label` or `split_label`."""
    return says_target(name) and _NOT_THE_TRUTH.isdisjoint(last_words_of(name))


def _telling_words(name: str) -> list[str]:
    return [word for word in last_words_of(name) if word not in _FILLERS]
