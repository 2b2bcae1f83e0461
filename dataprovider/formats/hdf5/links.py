"""Where the names in an HDF5 file lead, so that a group with several names can count once."""

import os
import posixpath
from contextlib import suppress
from typing import Any

import h5py

from dataprovider.files.urls import is_url
from dataprovider.formats.format import THIS_FILE, LinkTarget
from dataprovider.formats.hdf5.open_files import NOT_FOUND, address_of, child


class LinkFollower:
    """Follows the names in one file. A hard link has its target's address, and is not opened."""

    def __init__(self, file: Any, path: str) -> None:
        self._file = file
        self._links = file.id.links
        self._real_path = _real_path(path)
        root = LinkTarget((THIS_FILE, address_of(file["/"])), 0)
        self._targets = {"": root, "/": root}

    def follow(self, name: str) -> LinkTarget:
        if name not in self._targets:
            parent = self.follow(posixpath.dirname(name))
            self._targets[name] = self._follow_last_step(name, parent)
        return self._targets[name]

    def _follow_last_step(self, name: str, parent: LinkTarget) -> LinkTarget:
        if parent.address and parent.address[0] == THIS_FILE:
            with suppress(*NOT_FOUND):
                link = self._links.get_info(name.encode())
                if link.type == h5py.h5l.TYPE_HARD:
                    return LinkTarget((THIS_FILE, link.u), parent.n_links)
        node = child(self._file, name)
        if node is None:
            return LinkTarget(None, 0)
        holder = _real_path(node.file.filename)
        if holder == self._real_path:
            holder = THIS_FILE
        return LinkTarget((holder, address_of(node)), parent.n_links + 1)


def _real_path(path: str) -> str:
    if is_url(path):
        return path
    return os.path.realpath(path)
