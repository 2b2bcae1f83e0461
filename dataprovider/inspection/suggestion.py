"""A first config for some files. It says what it took for a sample, and asks where that is open."""

import posixpath
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from dataprovider.errors import ConfigError, DataProviderError, some
from dataprovider.files.paths import as_given
from dataprovider.files.remote import collector
from dataprovider.files.urls import Url
from dataprovider.inspection import bookkeeping, held_out, labels, left_out, outline
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.config_text import config_text
from dataprovider.inspection.conventions import cells, known, netcdf
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.patterns import layouts
from dataprovider.inspection.trial import Trial, try_out
from dataprovider.samples.field import Field
from dataprovider.sources.format_source import FormatSource

_MOST_TRIED = 16
_MOST_SHOWN = 4


@dataclass
class Suggestion:
    """A choice that works, and all that its config says.

    Attributes:
        files: The files that it reads.
        trial: The choice, as it was tried on the first of those.
        left_out: The datasets that it does not read.
        held_out: The files and datasets that it leaves for validation.
    """

    files: Files
    trial: Trial
    left_out: list[str]
    held_out: list[str]

    @property
    def choice(self) -> Choice:
        return self.trial.choice

    @cached_property
    def labelling(self) -> labels.Labelling:
        """This reads the labels of all files, and so is put off until a choice is shown."""
        with collector.paused():
            return labels.labelling_of(self.files, self.choice)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of the provider."""
        options: dict[str, Any] = {"batch_size": self.trial.batch_size}
        if self.choice.groups_are_classes:
            options["make_class_index"] = True
        if self.labelling.classes:
            options["class_index_map"] = self.labelling.classes
        return options

    @property
    def sources(self) -> list[FormatSource]:
        source_type = self.files.source_type
        return [source_type(self.files.given, **table) for table in self._source_tables()]

    def as_toml(self) -> str:
        path = as_given(self.files.paths)
        sources = [{"path": path, **table} for table in self._source_tables()]
        return config_text(self._notes(), self.options, sources)

    def _source_tables(self) -> list[dict[str, Any]]:
        """Return the arguments of each source, apart from its path."""
        choice = self.choice
        table = choice.arguments()
        if label := self.labelling.label:
            fields = {name: _without(field, label) for name, field in choice.fields.items()}
            table |= {"fields": fields, "label": label}
        if not choice.groups_are_classes:
            return [table]
        return [
            table | {"groups": group, "class_name": _class_name(group)}
            for group in choice.groups or ()
        ]

    def _notes(self) -> list[str]:
        notes = [f"A sample is {self.choice.sample}.", *self.choice.notes, *self.labelling.notes]
        if any(isinstance(path, Url) and path != path.secret for path in self.files.given):
            notes.append("URLs are shown without their query or password. Put those back.")
        if self.trial.unwritten:
            notes.append(
                f"Some rows of {some(self.trial.unwritten)} were never written. "
                "A default stands in for them, and the field NAME_present is false there. "
                "To leave them out instead, set filter_function."
            )
        label = self.labelling.label
        left_out = [name for name in self.left_out if not (label and _lies_in(name, label))]
        if left_out:
            notes.append(
                f"Left out: {some(left_out, 12)}. "
                'sample_axis = "none" repeats a dataset in every row.'
            )
        if self.held_out:
            notes.append(
                f"This is only the training data. Held out: {some(self.held_out)}. "
                "To read that, copy this config and change the names."
            )
        return notes


def _class_name(group: str) -> str:
    """Return `cat` for `images/cat`, and for the globs `cat/*` and `cat_*`."""
    return posixpath.basename(re.split(r"[*[]", group)[0].rstrip("_./")) or group


def _without(field: Field, label: Field) -> Field:
    """Take the label out of a stack of columns, where a model would see it as a feature."""
    if field.dataset != label.dataset or not isinstance(field.columns, tuple):
        return field
    others = tuple(column for column in field.columns if column != label.columns)
    return field._with(columns=others or field.columns)


def _lies_in(name: str, field: Field) -> bool:
    return f"{name}/".startswith(f"{field.dataset}/")


@collector.paused()
def suggest(given: Files, takes_the_usual: bool = False) -> tuple[Suggestion, bool]:
    """Return the one way to read some files, and whether it is only the usual one among several.

    Args:
        given: The files.
        takes_the_usual: Where one choice is clearly the usual one, take it and do not ask.

    Raises:
        ConfigError: The files leave the sample open. The message has a config for each choice.
    """
    suggestions = _suggestions(given)
    first = suggestions[0]
    is_open = len(suggestions) > 1 or bool(first.choice.doubt)
    if is_open and not (takes_the_usual and first.choice.is_usual):
        raise _question(given, suggestions)
    if first.trial.unwritten:
        raise ConfigError(
            f"{some(given.paths, 1)} has rows that were never written. If they should come all "
            f"the same, save this as a .toml file, and use that.\n\n{first.as_toml()}"
        )
    return first, is_open


def _suggestions(given: Files) -> list[Suggestion]:
    """Return each choice that works, with the usual one first. Raise if there is none."""
    files, held_out_files = held_out.training_files(given)
    with files.format.checked():
        choices, tree, read_tree = _choices_of(files)
        bare_dimensions = netcdf.bare_dimensions(files.first, tree)
    read_names = set(outline.leaves(read_tree))
    held_out_names = [
        form for form, names in outline.summary(tree).items() if names[0] not in read_names
    ]

    suggestions = []
    errors = []
    for choice in sorted(choices, key=lambda choice: not choice.is_usual)[:_MOST_TRIED]:
        try:
            trial = try_out(files, choice)
        except DataProviderError as error:
            errors.append((choice, error))
            continue
        unread = [name for name in left_out.forms_of(choice, tree) if name not in bare_dimensions]
        # If the fields name the other files, `path` has only the first.
        has_parallel_files = any(field.file for field in choice.fields.values())
        main_files = files.only_first() if has_parallel_files else files
        set_aside = held_out_files + held_out_names
        if held_out.only_mark_rows(files, choice, held_out_names):
            trial = _with_held_out_rows(trial, held_out_names, is_alone=len(choices) == 1)
            set_aside = held_out_files
        suggestions.append(Suggestion(main_files, trial, unread, set_aside))

    if errors and not suggestions:
        raise errors[0][1]
    if not suggestions:
        raise ConfigError(
            f"No dataset has rows that can be read from all of {some(files.paths)}. "
            "See `dataprovider inspect`."
        )
    if errors and len(suggestions) == 1:
        # The choice that is left may be the wrong one, so it must not win by default.
        failed, cause = errors[0]
        doubt = f"It may also be {failed.sample}, but that cannot be read: {cause}"
        trial = suggestions[0].trial
        suggestions[0].trial = trial._replace(choice=replace(trial.choice, doubt=doubt))
    return suggestions


def _with_held_out_rows(trial: Trial, marks: list[str], is_alone: bool) -> Trial:
    """Say that a choice has the held-out rows too, and have the user asked about it."""
    choice = trial.choice
    note = "This has all rows, also any that are held out. To leave those out, set filter_function"
    note += ", or list the others in groups." if choice.groups else "."
    doubt = f"{some(marks, 4)} may say which samples are held out, and those would come too."
    is_usual = choice.is_usual or (is_alone and not choice.doubt)
    choice = replace(
        choice, notes=[*choice.notes, note], doubt=choice.doubt or doubt, is_usual=is_usual
    )
    return trial._replace(choice=choice)


def _choices_of(files: Files) -> tuple[list[Choice], Tree, Tree]:
    """Return the choices, all names in the files, and those names that are not held out."""
    tree = bookkeeping.without_hidden_groups(outline.tree_of(files.format, files.paths[0]))
    training = held_out.training_tree(tree)
    if convention := known.convention_of(files.first, tree):
        offered = training if convention.has_pairs else tree
        if choices := convention.choices_of(files, offered):
            return choices, tree, offered
    if choices := cells.of_sparse_matrices(files, training):
        return choices, tree, training

    if len(files.given) > 1:  # Other files may have more blocks or episodes than the first.
        paths = outline.spread(files.paths, outline.MANY)
        tree = bookkeeping.without_hidden_groups(outline.tree_of(files.format, *paths))
        training = held_out.training_tree(tree)
    return layouts.choices_of(files, training), tree, training


def _question(files: Files, suggestions: list[Suggestion]) -> ConfigError:
    sentences = [f"{some(files.paths, 1)} does not say what a sample is."]
    sentences += dict.fromkeys(filter(None, (each.choice.doubt for each in suggestions)))
    if len(suggestions) == 1:
        sentences.append("If you mean this all the same, save it as a .toml file, and use that.")
    else:
        shown = "the"
        if len(suggestions) > _MOST_SHOWN:
            shown = f"the first {_MOST_SHOWN} of {len(suggestions)}"
        sentences.append(
            f"Here are {shown} choices; save the one that you mean as a .toml file, and use that."
        )
        if suggestions[0].choice.is_usual:
            sentences.append("The first is the usual one.")
    configs = [suggestion.as_toml() for suggestion in suggestions[:_MOST_SHOWN]]
    return ConfigError(" ".join(sentences) + "\n\n" + "\n".join(configs))
