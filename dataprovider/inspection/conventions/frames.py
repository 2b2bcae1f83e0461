"""The frames and series that pandas stores."""

from dataclasses import replace

from dataprovider.errors import some
from dataprovider.formats.nodes import Group
from dataprovider.inspection import outline, words
from dataprovider.inspection.choices import Choice
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.samples.conventions import frames
from dataprovider.samples.field import Field

_MEMBERS = {"axis0", "axis0_level0", "table", "values"}  # A frame has at least one of these.


def has_frames(root: Group, tree: Tree) -> bool:
    return bool(_frame_names(root, tree))


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Return a choice for each frame. Numbered frames with the same columns are one."""
    root = files.first
    names = _frame_names(root, tree)
    choices = []
    for form, members in outline.numbered_families(names).items():
        layouts = {tuple(frames.frame_of(name, root[name]).order) for name in members}
        if len(layouts) == 1 and "*" not in "".join(members):
            choices.append(_of_all(_of_frame(members[0], root[members[0]]), form))
            names = [name for name in names if name not in members]
    return choices + [_of_frame(name, root[name]) for name in names]


def _frame_names(root: Group, tree: Tree) -> list[str]:
    names = [
        name
        for name, branch in outline.branches(tree)
        if not _MEMBERS.isdisjoint(branch) and frames.is_frame(root[name])
    ]
    # The categories of a table are series within its group.
    return [name for name in names if name.rpartition("/meta/")[0] not in names]


def _of_all(first: Choice, form: str) -> Choice:
    """Turn the choice for one frame into that for all frames of its form."""

    def in_each(fields: dict[str, Field]) -> dict[str, Field]:
        return {
            "x" if name == field.dataset else name: field._with(dataset=".")
            for name, field in fields.items()
        }

    return replace(
        first,
        sample=f"a row of any frame {form}",
        groups=outline.as_glob(form),
        fields=in_each(first.fields),
        label_candidates=in_each(first.label_candidates),
    )


def _of_frame(name: str, group: Group) -> Choice:
    """The columns of numbers are one field. If there are none, each other column is a field."""
    if frames.is_series(group):
        return Choice(f"an entry of the series {name}", {name: Field(name)})

    frame = frames.frame_of(name, group)
    numbers = [column for column in frame.order if _holds_numbers(group, frame.columns[column])]
    others = [column for column in frame.order if column not in numbers]
    readable = [column for column in frame.order if not frame.columns[column].is_pickled]
    columns = {column: Field(name, columns=column) for column in readable}

    choice = Choice(f"a row of the frame {name}", columns)
    if numbers:
        choice.fields = {name: Field(name, columns=numbers)}
        choice.label_candidates = {
            column: field for column, field in columns.items() if words.says_target(column)
        }
    if numbers and others:
        choice.notes.append(
            f"Left out, since they are no numbers: the columns {some(others, 12)}. "
            "Each can be a field or the label."
        )
    return choice


def _holds_numbers(group: Group, column: frames.Column) -> bool:
    dtype = frames.type_of(group[column.dataset])
    if dtype.names:
        dtype = dtype[str(column.place)]
    return column.categories is None and dtype.kind in "biuf"
