"""The files that a URL means: itself, those in a folder, or the matches of a glob.

fsspec's own `glob` passes over a folder that it fails to list, which would lose files without a
word.
"""

import fnmatch
import glob
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import quote, unquote

from dataprovider.errors import ConfigError, DataError, DataProviderError
from dataprovider.files import urls
from dataprovider.files.remote.failures import NoFile

Entries = Callable[[str], dict[str, bool]]
"""Gives each name in a folder, and whether it is a folder too."""


def is_glob(name: str) -> bool:
    return re.search(r"[*?[]", urls.pieces_of(name).path) is not None


def may_be_folder(name: str) -> bool:
    """Return whether a URL ends in a slash. On the web, a file's download address can as well."""
    return urls.pieces_of(name).path.endswith("/")


def matches(
    name: str,
    look: Callable[[str], object],
    entries: Entries,
    belongs: Callable[[str], bool],
    takes_folders: bool = False,
) -> list[str]:
    """With `takes_folders`, a folder that `belongs` accepts counts as one file."""

    def is_whole(folder: urls.Pieces) -> bool:
        return takes_folders and belongs(_name_of(folder))

    url = urls.pieces_of(name)
    problem: DataProviderError = ConfigError(
        f"No file matches {name}."
        + (
            " A web server must list the folder for that; otherwise, give a list of URLs."
            if url.is_web
            else ""
        )
    )
    if is_glob(name):
        steps = url.path.split("/")
        if takes_folders and not steps[-1]:
            steps.pop()
        n_plain = next(at for at, step in enumerate(steps) if re.search(r"[*?[]", step))
        if found := list(
            _walk(url._replace(path="/".join(steps[:n_plain])), steps[n_plain:], entries, is_whole)
        ):
            return list(map(_name_of, found))
    try:
        if not may_be_folder(name) and "*" not in url.path:
            look(name)
            return [name]
    except NoFile as error:
        problem = problem if is_glob(name) else DataError(str(error))
    with suppress(DataError if isinstance(problem, DataError) else NoFile):
        if not is_glob(name) and (
            found := list(_walk(url._replace(path=url.path.rstrip("/")), ["*"], entries, is_whole))
        ):
            if own := [
                each for each in found if belongs(str(each._replace(path=quote(each.path))))
            ]:
                return list(map(_name_of, own))
            raise ConfigError(
                f"The folder {name} holds no file with a suffix of this kind. Use a glob."
            )
    if url.is_web and may_be_folder(name) and not is_glob(name):
        with suppress(NoFile):
            look(name)
            return [name]
    raise problem


def _name_of(found: urls.Pieces) -> str:
    if urls.pieces_of(str(found)).path != found.path and found.path:
        raise ConfigError(
            f"No URL can name {found.path}, since '::' and '?key=' have a meaning in one. "
            "Rename it."
        )
    return str(found)


def _walk(
    folder: urls.Pieces,
    steps: list[str],
    entries: Entries,
    is_whole: Callable[[urls.Pieces], bool],
    is_listed: bool = False,
) -> Iterator[urls.Pieces]:
    """As with local files, a name that exists is taken literally, even with brackets in it.

    `is_listed` says that the folder above has named this one, so that it may not be passed over.
    """
    try:
        listed = entries(_name_of(folder))
    except NoFile:
        if is_listed:
            raise DataError(
                f"The folder {folder} cannot be listed. Narrow the glob, or give a list of URLs."
            ) from None
        return
    step, rest = steps[0], steps[1:]
    if step == "**":
        yield from _walk(
            folder,
            rest or ["*"],
            lambda name: listed if name == str(folder) else entries(name),
            is_whole,
        )
    spelt: Callable[[str], str] = unquote if folder.is_web else str
    pattern = (
        glob.escape(spelt(step))
        if "*" not in step and spelt(step) in map(spelt, listed)
        else spelt(step)
    )
    for name, is_folder in listed.items():
        plain = spelt(name)
        if (plain.startswith(".") and not step.startswith(".")) or not fnmatch.fnmatchcase(
            plain, pattern
        ):
            continue
        inner = folder._replace(path=f"{folder.path}/{name}" if folder.path else name)
        if step == "**":
            if is_folder and not is_whole(inner):
                yield from _walk(inner, steps, entries, is_whole, is_listed=True)
        elif rest:
            if is_folder:
                yield from _walk(inner, rest, entries, is_whole, is_listed=True)
        elif not is_folder or is_whole(inner):
            yield inner
