"""Finding what `groups` matches in a file. A group that links give several names counts once."""

import fnmatch
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import h5py

from dataprovider.errors import ConfigError, DataError, nearest
from dataprovider.files.paths import is_pattern, natural
from dataprovider.files.urls import is_url
from dataprovider.sources.hdf5.groups import THIS_FILE, GroupAddress
from dataprovider.sources.hdf5.open_files import OpenFiles, address_of, child, find, names_near

_NOT_FOUND = (KeyError, OSError, RuntimeError, ValueError)


def match_groups(files: OpenFiles, path: str, patterns: Sequence[str]) -> dict[str, GroupAddress | None]:
    """Return the groups and datasets that `patterns` name, in order, and where each is stored.

    A glob may match nothing. A plain name that does not exist is kept, without an address, for the scan to report.
    Of several names for one group, the one that follows the fewest soft or external links is kept, and of
    those the first in natural order. A split goes by these names, and so not by the order of `patterns`.
    """
    file = files.file(path)
    names: list[str] = []
    for pattern in patterns:
        if is_pattern(pattern) and child(file, pattern) is None:
            matches = _walk(files, path, file, "", pattern.strip("/").split("/"), ())
            names += sorted(set(matches), key=natural)
        else:
            names.append(pattern.strip("/") or "/")
    for name in names:
        if not name.isascii() and name != name.encode(errors="replace").decode():
            raise DataError(f"{path}: the name {name!a} is not valid UTF-8. Rename it, or leave it out of groups.")

    links = _Links(file, path)
    targets = {name: links.follow(name) for name in names}
    kept_names: dict[GroupAddress | None, str] = {}
    for name, target in targets.items():
        rival = kept_names.setdefault(target.address, name)
        if rival != name and (target.n_links, natural(name)) < (targets[rival].n_links, natural(rival)):
            kept_names[target.address] = name
    return {
        name: target.address
        for name, target in targets.items()
        if target.address is None or kept_names[target.address] == name
    }


def refuse_if_it_has_data(files: OpenFiles, path: str, patterns: Sequence[str]) -> None:
    """For a file in which nothing matches. Its rows, under whatever names, would be missing from every epoch."""
    file = files.file(path)
    if _has_data(file, set()):
        offer = nearest(patterns[0], names_near(file, patterns[0]))
        given = patterns[0] if len(patterns) == 1 else list(patterns)
        raise ConfigError(
            f"groups={given!r} matches nothing in {path}, which has other data. {offer} Add a pattern for that to "
            "groups, or leave the file out of path."
        )


def _has_data(group: Any, visited: set[Any]) -> bool:
    """Whether there is an array with values in it, or a link to another file. Single values do not count."""
    visited.add(group)
    for name in _names_in(group):
        if _link_type(group, name) == h5py.h5l.TYPE_EXTERNAL:
            return True
        node = child(group, name)
        if isinstance(node, h5py.Dataset) and node.shape and node.size:
            return True
        if isinstance(node, h5py.Group) and node not in visited and _has_data(node, visited):
            return True
    return False


class _Target(NamedTuple):
    """What a name leads to."""

    address: GroupAddress | None  # None if it leads nowhere
    n_links: int  # soft and external ones on the way


class _Links:
    """Follows the names in one file. A hard link has its target's address, so most targets need not be opened."""

    def __init__(self, file: Any, path: str) -> None:
        self._file = file
        self._links = file.id.links
        self._real_path = path if is_url(path) else os.path.realpath(path)
        root = _Target((THIS_FILE, address_of(file["/"])), 0)
        self._targets = {"": root, "/": root}

    def follow(self, name: str) -> _Target:
        if name not in self._targets:
            self._targets[name] = self._follow_last_step(name, self.follow(posixpath.dirname(name)))
        return self._targets[name]

    def _follow_last_step(self, name: str, parent: _Target) -> _Target:
        if parent.address and parent.address[0] == THIS_FILE:
            with suppress(*_NOT_FOUND):
                link = self._links.get_info(name.encode())
                if link.type == h5py.h5l.TYPE_HARD:
                    return _Target((THIS_FILE, link.u), parent.n_links)
        node = child(self._file, name)
        if node is None:
            return _Target(None, 0)
        holder = node.file.filename
        if not is_url(holder):
            holder = os.path.realpath(holder)
        if holder == self._real_path:
            holder = THIS_FILE
        return _Target((holder, address_of(node)), parent.n_links + 1)


def _walk(
    files: OpenFiles, path: str, group: Any, prefix: str, steps: list[str], above: tuple[Any, ...]
) -> Iterator[str]:
    """Yield the names below `group`, which is called `prefix`, that match the steps of a glob."""
    step, *rest = steps
    if step == "**":
        yield from _walk(files, path, group, prefix, rest or ["*"], above)
        names = _names_in(group)
        rest = steps
    elif step in group:
        names = [step]
    else:
        names = [name for name in _names_in(group) if fnmatch.fnmatchcase(name, step)]
    for name in names:
        if not rest:
            yield prefix + name
            continue
        inner = child(group, name)
        if inner is None and step != "**" and _link_type(group, name) != h5py.h5l.TYPE_SOFT:
            find(files, path, prefix + name)  # It raises: the matches in a missing file must not just be left out.
        if isinstance(inner, h5py.Group) and inner not in above:  # links can form a cycle
            yield from _walk(files, path, inner, f"{prefix}{name}/", rest, (*above, group))


def _link_type(group: Any, name: str) -> int:
    kind: int = group.id.links.get_info(name.encode(errors="surrogateescape")).type
    return kind


def _names_in(group: Any) -> list[str]:
    """h5py would give a name that is not UTF-8 as bytes."""
    names: list[bytes] = []
    group.id.links.iterate(names.append)
    return [name.decode(errors="surrogateescape") for name in names]
