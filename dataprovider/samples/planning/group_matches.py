"""Finding what `groups` matches in a file. A group that links give several names counts once."""

import fnmatch
from collections.abc import Hashable, Iterator, Sequence

from dataprovider.errors import ConfigError, DataError, nearest
from dataprovider.files.paths import is_pattern, natural
from dataprovider.formats.format import Format, GroupAddress
from dataprovider.formats.nodes import Dataset, Group
from dataprovider.samples.planning.examiner import names_near


def match_groups(
    format: Format, path: str, patterns: Sequence[str]
) -> dict[str, GroupAddress | None]:
    """Return the groups and datasets that `patterns` name, in order, and where each is stored.

    A glob may match nothing. A plain name that does not exist is kept, for the scan to report. Of
    several names for one group, the one that follows the fewest soft or external links is kept, and
    of those the first in natural order. A split goes by these names, and so not by the order of
    `patterns`.
    """
    root = format.open(path)
    names: list[str] = []
    for pattern in patterns:
        if is_pattern(pattern) and pattern not in root:
            matches = _walk(root, "", pattern.strip("/").split("/"), ())
            names += sorted(set(matches), key=natural)
        else:
            names.append(pattern.strip("/") or "/")
    for name in names:
        if not name.isascii() and name != name.encode(errors="replace").decode():
            raise DataError(
                f"{path}: the name {name!a} is not valid UTF-8. "
                "Rename it, or leave it out of groups."
            )

    targets = format.follow_links(path, names)
    kept_names: dict[GroupAddress | None, str] = {}
    for name, target in targets.items():
        rival = kept_names.setdefault(target.address, name)
        if rival != name and (target.n_links, natural(name)) < (
            targets[rival].n_links,
            natural(rival),
        ):
            kept_names[target.address] = name
    return {
        name: target.address
        for name, target in targets.items()
        if target.address is None or kept_names[target.address] == name
    }


def refuse_if_it_has_data(format: Format, path: str, patterns: Sequence[str]) -> None:
    """For a file in which nothing matches. Its rows would be missing from every epoch."""
    root = format.open(path)
    if _has_data(root, set()):
        offer = nearest(patterns[0], names_near(root, patterns[0]))
        given = patterns[0] if len(patterns) == 1 else list(patterns)
        raise ConfigError(
            f"groups={given!r} matches nothing in {path}, which has other data. "
            f"{offer} Add a pattern for that to "
            "groups, or leave the file out of path."
        )


def _has_data(group: Group, visited: set[Hashable]) -> bool:
    """Whether there is an array with values, or a link to another file.

    Single values do not count.
    """
    visited.add(group.identity)
    for name in group.names():
        if group.link_kind(name) == "external":
            return True
        node = group.child(name)
        if isinstance(node, Dataset) and node.shape and node.size:
            return True
        if isinstance(node, Group) and node.identity not in visited and _has_data(node, visited):
            return True
    return False


def _walk(
    group: Group, prefix: str, steps: list[str], above: tuple[Hashable, ...]
) -> Iterator[str]:
    """Yield the names below `group`, which is called `prefix`, that match the steps of a glob."""
    step, *rest = steps
    if step == "**":
        yield from _walk(group, prefix, rest or ["*"], above)
        names = group.names()
        rest = steps
    elif step in group:
        names = [step]
    else:
        names = [name for name in group.names() if fnmatch.fnmatchcase(name, step)]
    for name in names:
        if not rest:
            yield prefix + name
            continue
        inner = group.child(name)
        if inner is None and step != "**" and group.link_kind(name) != "soft":
            group.find(name)  # It raises: the matches in a missing file must not just be left out.
        if isinstance(inner, Group) and inner.identity not in above:  # Links can form a cycle.
            yield from _walk(inner, f"{prefix}{name}/", rest, (*above, group.identity))
