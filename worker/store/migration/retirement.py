"""Deleting a shard's keys of format 1 once no replica of release 0.1.0 is left.

Such a replica does not say that it runs. But whatever its roles, it remembers the field `imported` of each
shard's `meta`, and puts it back within a second if Redis loses it. So a *roll call* offers that field, takes
it away, and looks whether it comes back. The field changes nothing else while the store's id stays the same.

Rounds are counted, not seconds, so an outage of Redis is not taken for silence.
"""

from worker.store import recount
from worker.store.catalog import Catalog
from worker.store.keys import FORMAT
from worker.store.migration import format1
from worker.store.migration.convert import LEASE_SECONDS, republish
from worker.store.migration.format1 import Marker
from worker.store.session import Command, Session, hset_all

_STEP_SECONDS = 2  # a silent round takes two steps: the offer, and the wait for an answer
SILENT_ROUNDS = 8


def call_roll(session: Session, marker: Marker) -> bool:
    """Takes the next step, if that is due. True if no old replica has answered for long enough."""
    silent, now = int(marker.get("silent_rounds", 0)), int(session.call("TIME")[0])
    if abs(now - int(marker.get("called_at", 0))) < _STEP_SECONDS:
        return False
    key, is_asking = session.keys.marker, marker.get("asking") == "1"
    write: Command
    if "imported" in marker:
        write, silent = ("HDEL", key, "imported"), 0 if is_asking else silent
    elif silent + 1 >= SILENT_ROUNDS:
        return True
    else:
        write, silent = ("HSET", key, "imported", 1), silent + is_asking
    state = {"asking": int("imported" in marker), "silent_rounds": silent, "called_at": now}
    format1.write_if_unchanged(session, marker, [write, *hset_all(key, format1.announcement(marker) | state)])
    return False


def close(session: Session, marker: Marker) -> None:
    """Shuts release 0.1.0 out, unless it has written anything since `marker` was read."""
    keys = session.keys
    writes = [
        ("UNLINK", keys.marker),
        ("HSET", keys.marker, "format", FORMAT, "retiring", 1),
        ("HSET", keys["meta"], "beside", ""),
        session.touch(),
    ]
    format1.write_if_unchanged(session, marker, writes)


def delete_old_keys(catalog: Catalog) -> None:
    with catalog.shard.session() as session:
        keys = session.keys
        for name in format1.experiments(session):
            session.pipeline(
                *(("UNLINK", format1.key(keys, kind, name)) for kind in format1.EXPERIMENT_KINDS)
            )
        for kind in format1.SHARD_KINDS:
            session.call("UNLINK", format1.key(keys, kind))
    # An old replica that puts back a purge which Redis has lost deletes the experiment's documented hashes.
    with catalog.leased(term=LEASE_SECONDS) as lease:
        recount.fold_all(catalog, lease)
        republish(lease, catalog.names)
        lease.writes.append(("HDEL", keys.marker, "retiring"))
        lease.commit()
