"""fsspec's chains, such as `zip://a.h5::simplecache::https://host/all.zip`, one link at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import fsspec

from dataprovider.files import urls
from dataprovider.files.remote.options import StorageOptions

ARCHIVES = ("zip", "tar")
CACHES = ("simplecache", "filecache", "blockcache", "cached")


class Link(NamedTuple):
    """A URL with its secrets, and the options for it and for the rest of its chain.

    As in fsspec, a table that is named after a protocol holds the options for that protocol, and
    all other options are for the first.
    """

    url: str
    options: Mapping[str, Any]

    @property
    def protocol(self) -> str:
        return urls.pieces_of(self.url).protocol

    def flattened(self) -> "Link":
        """Return this link with the table for its own protocol merged into its options."""
        options = dict(self.options)
        if isinstance(options.get(self.protocol), Mapping):
            options = {**options.pop(self.protocol), **options}
        return Link(self.url, StorageOptions(options))

    def inner(self) -> "Link | None":
        """Return the link that an archive or a cache reads from, or None if no URL says which."""
        url = urls.pieces_of(self.url)
        if "::" in url.scheme:
            if self.protocol in ARCHIVES:
                return None
            inner_url = self.url.partition("::")[2]
        elif url.chain:
            inner_url = url.chain.removeprefix("::")
            if self.protocol in CACHES and url.path:
                return None
        else:
            inner_url = self.options.get("fo", url.path if self.protocol in CACHES else None)
            if not isinstance(inner_url, str):
                return None
            if self.options.get("target_protocol") and not urls.is_url(inner_url):
                inner_url = f"{self.options['target_protocol']}://{inner_url}"
        if not urls.is_url(inner_url):
            inner_url = f"file://{inner_url}"

        options = dict(self.options.get("target_options") or {})
        for protocol in fsspec.available_protocols():
            is_in_chain = f"{protocol}:" in inner_url
            if is_in_chain and isinstance(self.options.get(protocol), Mapping):
                options[protocol] = self.options[protocol]
        return Link(inner_url, StorageOptions(options))
