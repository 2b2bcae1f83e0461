"""How ranks with providers of their own get the same snapshot of a set for an epoch.

The first rank to start an epoch takes the newest snapshot, and writes it into the table `seats`.
The others find it there and add their own seats, so no rank ever waits for another. An *agreement*
is the seats of one job and epoch.

Jobs have no names, so a later job with the same options must not be taken for a late rank. A
process that comes again as the same rank therefore starts a new agreement. And an agreement ends
with its processes, or once all ranks have come and no provider reads its snapshot any more.

The table is made on first use. It holds nothing that lasts, and older releases ignore it.
"""

from collections.abc import Callable
from sqlite3 import Connection

from dataprovider.comm.messages import Seat
from dataprovider.sources.store import reservoir

_REMEMBERED = 16  # epochs by which a rank may be ahead of another

_TABLE = """CREATE TABLE IF NOT EXISTS seats (
    job TEXT NOT NULL, epoch INTEGER NOT NULL, rank INTEGER NOT NULL, world_size INTEGER NOT NULL,
    pid INTEGER NOT NULL, holder TEXT NOT NULL, snapshot INTEGER NOT NULL)"""


def agree(db: Connection, seat: Seat, holder: str, newest: Callable[[], int]) -> int:
    """Return the snapshot for a rank's epoch, within a transaction that writes.

    Args:
        holder: The name under which the rank's provider pins snapshots.
        newest: Gives the set's snapshot as of now.
    """
    db.execute(_TABLE)
    _forget_ended_jobs(db)
    snapshot = _agreed_snapshot(db, seat)
    if not seat.binding:
        return newest() if snapshot is None else snapshot

    if snapshot is None:
        snapshot = newest()
        db.execute("DELETE FROM seats WHERE job = ? AND epoch = ?", (seat.job, seat.epoch))
    row = (seat.job, seat.epoch, seat.rank, seat.world_size, seat.pid, holder, snapshot)
    db.execute("INSERT INTO seats VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    db.execute(
        """DELETE FROM seats WHERE job = ?1 AND pid = ?2 AND rank = ?3 AND rowid NOT IN
        (SELECT rowid FROM seats WHERE job = ?1 AND pid = ?2 AND rank = ?3
        ORDER BY rowid DESC LIMIT ?4)""",
        (seat.job, seat.pid, seat.rank, _REMEMBERED),
    )
    return snapshot


def awaited(db: Connection, holder: str) -> set[int]:
    """Return the snapshots that a provider has had and keeps pinned, since some rank has not."""
    db.execute(_TABLE)
    query = """SELECT snapshot FROM seats GROUP BY job, epoch
        HAVING max(holder = ?) AND count(DISTINCT rank) < world_size"""
    return {snapshot for (snapshot,) in db.execute(query, (holder,))}


def _agreed_snapshot(db: Connection, seat: Seat) -> int | None:
    """Return the snapshot of the agreement that this rank belongs to, if there is one."""
    query = "SELECT rank, pid, snapshot FROM seats WHERE job = ? AND epoch = ?"
    seats = db.execute(query, (seat.job, seat.epoch)).fetchall()
    if not seats or any((rank, pid) == (seat.rank, seat.pid) for rank, pid, _ in seats):
        return None
    snapshot: int = seats[0][2]
    if reservoir.readable_set(db, snapshot) is None:
        return None
    is_late = all(rank != seat.rank for rank, _, _ in seats)
    # With tensor parallelism, several processes have the same rank.
    if is_late or snapshot in reservoir.pinned(db):
        return snapshot
    return None


def _forget_ended_jobs(db: Connection) -> None:
    """Delete the agreements whose processes have all ended."""
    pids = [pid for (pid,) in db.execute("SELECT DISTINCT pid FROM seats")]
    ended = {pid for pid in pids if not reservoir.is_running(pid)}
    if not ended:
        return
    agreements = db.execute(
        "SELECT job, epoch, group_concat(pid) FROM seats GROUP BY job, epoch"
    ).fetchall()
    for job, epoch, members in agreements:
        if ended.issuperset(map(int, members.split(","))):
            db.execute("DELETE FROM seats WHERE job = ? AND epoch = ?", (job, epoch))
