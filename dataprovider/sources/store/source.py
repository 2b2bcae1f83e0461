"""One set of a sample store, as a source."""

import json
import os
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from msgspec.structs import replace

from dataprovider.array_types import Rows
from dataprovider.comm.messages import Seat
from dataprovider.errors import ConfigError, DataError, nearest, shown
from dataprovider.samples.labels import Labels
from dataprovider.samples.part import Part, Ragged
from dataprovider.sources.source import LiveSource
from dataprovider.sources.store import agreements, encoding, reservoir
from dataprovider.sources.store.database import Database
from dataprovider.sources.store.reservoir import NUMBERS, SHIFT


class StoreSource(LiveSource):
    """A part's key has the first id of its set, the sample in each slot, and the fields as they are
    encoded.
    """

    def __init__(
        self,
        database: Database,
        name: str,
        ragged: Ragged | None,
        longest_first: bool,
        owner: object,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        if ragged not in (None, "pad", "list"):
            raise ConfigError(f"ragged must be 'pad' or 'list', not {shown(ragged)}.")
        if self.split_by == "range":
            raise ConfigError(
                "A store's samples come and go, so a stretch of them would move. "
                "Split by row or a Field."
            )
        self._database, self._name, self._ragged, self.longest_first = (
            database,
            name,
            ragged,
            bool(longest_first),
        )
        self._owner = owner  # keeps a store in memory alive
        self._token = os.urandom(8).hex()

    def _arguments(self) -> dict[str, Any]:
        return {"samples": self._title, "ragged": self._ragged, "longest_first": self.longest_first}

    def recipe(self) -> str:
        return f"SampleStore({self._title!r}, {self._ragged}, {self.longest_first}, {self.label})"

    @property
    def _title(self) -> str:
        return f"{self._database.path.parent}::{self._name}"

    def snapshot(
        self, wanted: int | None, keep: Sequence[int], seat: Seat | None = None
    ) -> int | None:
        holder = self._holder()
        with self._database.transaction(write=True) as db:
            if wanted is not None:
                stored = reservoir.readable_set(db, wanted)
                if stored is None or stored.name != self._name:
                    return None
            elif seat is None:
                wanted = self._newest(db)
            else:
                seat = replace(seat, job=f"{seat.job}, set {self._name!r}, split {self.split}")
                wanted = agreements.agree(db, seat, holder[1], lambda: self._newest(db))
            pins = {wanted, *keep}
            if seat is not None:
                pins |= agreements.awaited(db, holder[1])
            db.execute("DELETE FROM pins WHERE pid = ? AND holder = ?", holder)
            db.executemany(
                "INSERT INTO pins VALUES (?, ?, ?)", [(snapshot, *holder) for snapshot in pins]
            )
            reservoir.drop_cleared(db)
            return wanted

    def _newest(self, db: Connection) -> int:
        if (stored := reservoir.find(db, "name", self._name)) is None:
            names = [name for (name,) in db.execute("SELECT name FROM sets WHERE name IS NOT NULL")]
            raise DataError(
                f"{self._title} has no samples. Add some first. {nearest(self._name, names)}"
            )
        return stored.origin + stored.added

    def release(self) -> None:
        with self._database.transaction(write=True) as db:
            db.execute("DELETE FROM pins WHERE pid = ? AND holder = ?", self._holder())

    def _holder(self) -> tuple[int, str]:
        """Workers come and go, so the pins are the provider's."""
        pid, provider = self._resources.owner
        return pid, provider + self._token

    def labels(self, part: Part) -> Labels | None:
        with self._database.unmapped():
            return super().labels(part)

    def scan(self, item: int) -> list[Part]:
        with self._database.transaction() as db:
            if (own := reservoir.find(db, "id", item >> SHIFT)) is None:
                raise self._gone()
            fields, members = layout_at(db, item), reservoir.members(db, own, item & NUMBERS)
        layout = dict(fields)
        for name, info in layout.items():
            if self._ragged and info.shape:
                fields[name] = replace(
                    info,
                    shape=info.shape if info.varies else (-1, *info.shape[1:]),
                    ragged=self._ragged,
                )
        return [
            Part(
                self._title,
                own.size(item & NUMBERS),
                fields,
                (own.origin, members, layout),
                row_bytes=0,
            )
        ]

    def read(self, part: Part, rows: Rows, fields: Sequence[str]) -> dict[str, Any]:
        origin, members, layout = part.key
        ids = origin + (rows if members is None else members[rows])
        order = ids.argsort()  # neighbours in the tree are found faster
        query = (
            "SELECT data FROM json_each(?) AS wanted CROSS JOIN samples ON samples.id = "
            "wanted.value"
        )
        with self._database.transaction() as db:
            found = db.execute(query, (json.dumps(ids[order].tolist()),)).fetchall()
        if len(found) != len(rows):
            raise self._gone()
        return encoding.decode([found[place][0] for place in order.argsort().tolist()], layout)

    def _gone(self) -> DataError:
        return DataError(
            f"{self._title}: samples of this epoch have been deleted. Go on with the next epoch."
        )


def layout_at(db: Connection, snapshot: int) -> encoding.SampleFields:
    """The fields of the samples in a snapshot; empty if there are none."""
    query = "SELECT fields FROM layouts WHERE id >= ? AND id < ? ORDER BY id DESC"
    row = db.execute(query, (snapshot & ~NUMBERS, snapshot)).fetchone()
    return encoding.load_layout(row[0]) if row else {}
