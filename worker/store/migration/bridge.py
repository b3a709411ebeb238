"""Carrying pauses, definitions, cuts and purges both ways, while a shard has both formats.

The `carried` hash has each record of format 1 as it was last carried. What differs from that was said on the
old side: it becomes facts, and the later of two facts wins as usual. The outcome is then written back.
"""

import time

import msgspec
from msgspec.structs import replace

from worker.schema import facts
from worker.schema.batch import cutoffs_at, parse_positions
from worker.schema.definitions import Record
from worker.schema.facts import PURGE, Fact, Facts
from worker.store.catalog import Catalog
from worker.store.migration import format1
from worker.store.migration.format1 import Marker, OldRecord
from worker.store.session import Command, Session, hset_all


class Bridge:
    """It remembers what it has seen, so that a look costs little when nothing has changed."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._revisions: tuple[str, bytes | None] | None = None
        self._seen: dict[str, tuple[bytes | None, Record]] = {}

    def carry_all(self, session: Session, marker: Marker) -> None:
        """Afterwards format 2 has all that format 1 had when `marker` was read."""
        catalog = self._catalog
        revisions = (marker["config"], session.call("HGET", session.keys["meta"], "facts"))
        if revisions == self._revisions:
            return
        pages = session.scan(format1.key(session.keys, "revisions"))
        old = {name.decode(): revision for page in pages for name, revision in page.items()}
        with catalog.lock:
            catalog.sync_on(session)
            found = {
                name: (old.get(name), catalog[name]) for name in old.keys() | dict(catalog.records()).keys()
            }
        for name, state in found.items():
            if self._seen.get(name) != state:
                carry(catalog, session, name)
        self._revisions, self._seen = revisions, found


def carry(catalog: Catalog, session: Session, name: str) -> None:
    """Makes both formats say the same of one experiment."""
    definitions, carried = (format1.key(session.keys, kind) for kind in ("definitions", "carried"))
    while format1.is_held(marker := format1.read_marker(session)):
        stored, last = session.pipeline(("HGET", definitions, name), ("HGET", carried, name))
        old = OldRecord.parse(stored)
        with catalog.lock:
            catalog.sync_on(session)
            if stored != last:
                catalog.add(session, name, _said_since(session, OldRecord.parse(last), old, catalog[name]))
            # The next change on the old side gets a later revision than this, and so than each of the facts.
            revisions = (fact.revision for fact in catalog.facts.get(name, {}).values())
            new = OldRecord.of(catalog[name], max(old.revision + 1, int(time.time() * 1000), *revisions))
        if new.converted() != old.converted():
            writes = _write_back(session, marker, name, old, new)
        elif stored and stored != last:
            writes = [("HSET", carried, name, stored)]
        else:
            return
        if format1.write_if_unchanged(session, marker, writes):
            return


def _said_since(session: Session, last: OldRecord, old: OldRecord, record: Record) -> Facts:
    before = facts.values_of(last.converted()) if last.purge == old.purge else {}
    known = {subject: Fact(0, value) for subject, value in before.items()}
    said = facts.changes_to(known, facts.values_of(old.converted()), old.revision)
    said.pop(PURGE, None)
    if old.purge > record.purge:
        # The purge takes all that format 2 has counted, which is more than format 1 knows of. So this
        # fact comes after the one that a conversion would make of the same record.
        cutoffs = cutoffs_at(parse_positions(session.read("offsets")))
        purge = replace(old.converted(), purged_before=cutoffs)
        said[PURGE] = Fact(old.revision + 1, facts.values_of(purge)[PURGE])
    return said


def _write_back(session: Session, marker: Marker, name: str, old: OldRecord, new: OldRecord) -> list[Command]:
    keys, text, announcement = session.keys, msgspec.json.encode(new), format1.announcement(marker)
    values = {"definitions": text, "carried": text, "revisions": new.revision}
    writes: list[Command] = [("HSET", format1.key(keys, kind), name, value) for kind, value in values.items()]
    if new.purge != old.purge:
        writes += [("UNLINK", format1.key(keys, kind, name)) for kind in format1.EXPERIMENT_KINDS]
        writes.append(("ZADD", format1.key(keys, "changed"), announcement["version"], name))
    return writes + hset_all(keys.marker, announcement)
