"""Neurodata Without Borders. Its samples are the rows of a table, or the steps of a time series.

A table is a group with the attribute `colnames`, and a dataset for each column. A ragged column,
such as the spike times of each unit, is a flat dataset `NAME` and each row's stop in `NAME_index`.
A time series is a group with `data`, whose first axis is time, and `timestamps` or `starting_time`.
"""

import re
from dataclasses import replace

from dataprovider.errors import some
from dataprovider.formats.nodes import Group
from dataprovider.inspection import outline
from dataprovider.inspection.choices import Choice, named, usual_first
from dataprovider.inspection.files import Files
from dataprovider.inspection.outline import Tree
from dataprovider.inspection.surveys import can_read, places_of, surveys_of
from dataprovider.samples.conventions import names

_ON_WINDOWS = (
    "For several steps in a sample, give the fields a window. "
    'Windows overlap, so a split then needs split_by = "range" or "file".'
)
_ON_UNITS = "Its values come as they are stored, without NWB's conversion and offset."


def is_nwb(root: Group, tree: Tree) -> bool:
    if "nwb_version" in root.attrs or names.attribute(root, "neurodata_type") == "NWBFile":
        return True
    return "id" in tree.get("units", {}) and "colnames" in root["units"].attrs


def choices_of(files: Files, tree: Tree) -> list[Choice]:
    """Return a choice for each table and each time series. The sorted units are the usual one."""
    root = files.first
    tables = []
    series = []
    for name, branch in outline.branches(tree):
        if name.partition("/")[0] == "general":  # It describes the experiment and its electrodes.
            continue
        if "id" in branch and ("colnames" in root[name].attrs or name == "units"):
            tables.append(name)
        elif _is_series(branch):
            series.append(name)

    of_tables = {name: _of_table(files, name, list(root[name].names())) for name in tables}
    of_units = of_tables.pop("units", None)
    of_series = []
    for form, members in outline.numbered_families(series).items():
        if sweeps := _of_sweeps(files, form):
            of_series.append(sweeps)
            series = [name for name in series if name not in members]
    of_series += filter(None, (_of_series(files, name) for name in series))

    choices = list(filter(None, [of_units, *of_series, *of_tables.values()]))
    if not of_units and (lacking := _series_in_only_some(files)):
        doubt = f"Only some of the files have {some(lacking, 4)}."
        choices = [replace(choice, doubt=choice.doubt or doubt) for choice in choices]
    if of_units or len(of_series) == 1:
        return usual_first(choices)
    return choices


def _is_series(branch: Tree) -> bool:
    return "data" in branch and not {"timestamps", "starting_time"}.isdisjoint(branch)


def _series_in_only_some(files: Files) -> list[str]:
    """Return the series that some files lack. Numbered sweeps may differ in their count."""
    if len(files.given) == 1:
        return []
    forms_by_file = []
    for path in outline.spread(files.paths, outline.MANY):
        branches = outline.branches(outline.tree_of(files.format, path))
        series = [name for name, branch in branches if _is_series(branch)]
        forms_by_file.append({re.sub(r"\d+", "*", name) for name in series})
    return sorted(set.union(*forms_by_file) - set.intersection(*forms_by_file))


def _of_table(files: Files, table: str, members: list[str]) -> Choice | None:
    places = places_of(files)
    all_names = [f"{table}/{member}" for member in sorted(members)]
    surveys = surveys_of(files, places, all_names)
    by_name = {survey.name: survey for survey in surveys}
    if f"{table}/id" not in by_name:
        return None

    n_rows = by_name[f"{table}/id"].rows()
    fields = []
    unmarked = []
    for name, survey in by_name.items():
        index = by_name.get(f"{name}_index")
        is_an_index = name.endswith("_index") and name.removesuffix("_index") in all_names
        # A column that is ragged on two levels has an index of its index. No field reads that.
        if is_an_index or f"{name}_index_index" in by_name or (index or survey).rows() != n_rows:
            continue
        if index is None:
            fields.append(survey.as_field())
        elif not names.holds_stops(files.first[index.name]):
            unmarked.append(name)
        elif can_read(files, places[0], ragged := survey.as_field(row_splits=index.name)):
            fields.append(ragged)

    choice = Choice(f"a row of the table {table}", named(fields))
    if unmarked:
        choice.doubt = (
            f"The index of {some(unmarked)} is not marked as NWB's VectorIndex. To read it, give "
            'the field row_splits = "module:name", a function that puts a 0 before the index.'
        )
    return choice


def _of_series(files: Files, series: str) -> Choice | None:
    surveys = surveys_of(files, places_of(files), [f"{series}/data", f"{series}/timestamps"])
    if not surveys or surveys[0].name != f"{series}/data" or not any(surveys[0].rows()):
        return None
    fields = named(survey.as_field() for survey in surveys if survey.rows() == surveys[0].rows())
    return Choice(f"a time step of {series}", fields, notes=[_ON_WINDOWS, _ON_UNITS])


def _of_sweeps(files: Files, form: str) -> Choice | None:
    """Return the choice in which each of some numbered series is one sample."""
    groups = outline.as_glob(form)
    surveys = surveys_of(files, places_of(files, groups), ["data"])
    if not surveys:
        return None
    fields = named([surveys[0].as_field(None)])
    # Two or three may as well be the long recordings of as many probes.
    doubt = ""
    if len(surveys[0].shapes) < outline.MANY * len(files.given):
        doubt = f"{form} may be short sweeps, or long recordings. For steps, drop sample_axis."
    return Choice(f"a whole time series {form}", fields, groups, notes=[_ON_UNITS], doubt=doubt)
