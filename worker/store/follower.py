"""Following a shard: each poll costs what has changed, not what is stored."""

import time
from dataclasses import dataclass, field

import numpy as np

from worker.bandit.evidence import Floats
from worker.schema.batch import Position, is_same_topic, parse_positions
from worker.schema.definitions import Record
from worker.store import identity, journal
from worker.store.catalog import Catalog
from worker.store.counts import Counts
from worker.store.journal import Appended, GapError
from worker.store.names import Pages
from worker.store.session import Session

_WRITER_SECONDS = 5


@dataclass
class ShardStatus:
    meta: dict[str, str] = field(default_factory=dict)
    positions: dict[str, Position] = field(default_factory=dict)
    counters: dict[str, str] = field(default_factory=dict)


@dataclass
class Update:
    """What has changed since the last poll. None of it is changed afterwards, so it may cross threads."""

    records: dict[str, Record] = field(default_factory=dict)
    pages: dict[str, Pages] = field(default_factory=dict)
    counts: Counts | None = None  # takes the place of all that was known
    entries: list[Appended] = field(default_factory=list)
    half_lives: Floats = field(default_factory=lambda: np.zeros(0))


class Follower:
    def __init__(self, catalog: Catalog, only: str | None = None) -> None:
        self.catalog, self._only = catalog, only
        self.status = ShardStatus()
        # Redis has lost writes, and ingest has not yet read them again. No counts are handed out meanwhile.
        self.is_rebuilding = False
        self._cursor: int | None = None  # the last journal entry that was handed out
        self._changed_records, self._changed_pages = catalog.watch(), catalog.watch()
        self._writers: dict[str, float] = {}

    @property
    def writers(self) -> int:
        """How many serving processes have selected lately."""
        since = time.monotonic() - _WRITER_SECONDS
        self._writers = {writer: at for writer, at in self._writers.items() if at > since}
        return len(self._writers)

    def poll(self) -> Update:
        with self.catalog.shard.session() as session:
            version = (session.call("HGET", session.keys["meta"], "version") or b"").decode()
            if (
                self._cursor is not None
                and version == self.status.meta["version"]
                and not self._changed_records
            ):
                return Update()
            with self.catalog.lock:
                update = self._read(session, version)
                update.records = {name: self.catalog[name] for name in self._wanted(self._changed_records)}
                if not self.is_rebuilding:
                    names = self.catalog.names
                    update.pages = {
                        name: names.live.get(name, {}) for name in self._wanted(self._changed_pages)
                    }
                    update.half_lives = names.half_lives.copy()
        self._writers |= {each.entry.writer: time.monotonic() for each in update.entries if each.entry.writer}
        return update

    def _wanted(self, changed: set[str]) -> list[str]:
        wanted = [name for name in changed if name and self._only in (None, name)]
        changed.clear()
        return wanted

    def _read(self, session: Session, version: str) -> Update:
        """Counters are read before the journal and the rest after it, so that none is ahead of its due."""
        counters, update, cursor = session.read("counters"), Update(), self._cursor
        if cursor is not None:
            try:
                update.entries = list(journal.read_after(session, cursor))
            except GapError:
                cursor = self._cursor = None
        self.catalog.sync_on(session)
        meta, positions = session.read("meta"), parse_positions(session.read("offsets"))
        if "id" not in meta:
            raise GapError("Redis has just been emptied")
        if cursor is None:
            # A cut that was put back is not in force until its experiment has been recounted.
            is_outdated = self.is_rebuilding and bool(self.catalog.names.outdated)
            self.is_rebuilding = is_outdated or self._is_behind(meta, positions)
            if self.is_rebuilding:
                return update
            update.counts, cursor = self._load(session, int(meta["folded"]))
        self._cursor = update.entries[-1].id if update.entries else cursor
        self.status = ShardStatus(meta | {"version": version}, positions, counters)
        return update

    def _load(self, session: Session, folded: int) -> tuple[Counts, int]:
        """The blocks may be of different moments. The journal brings them all to its end."""
        counts, names = Counts(), self.catalog.names
        self.catalog.sync_on(session)
        counts.load(session, sorted(names.pages if self._only is None else names.owned_by(self._only)))
        entries = list(journal.read_after(session, folded))
        if counts.newest > (cursor := entries[-1].id if entries else folded):
            raise GapError("Redis has lost writes while its counts were read")
        self.catalog.sync_on(session)
        counts.apply(entries, names.half_lives)
        self._changed_pages.update(names.live)
        return counts, cursor

    def _is_behind(self, meta: dict[str, str], positions: dict[str, Position]) -> bool:
        if identity.is_replaced(self.status.meta, meta):
            return False
        # Topics that are no longer read, or were made anew, will never get back to where they were.
        topics = dict(each.split(":", 1) for each in meta.get("topics", "").split())
        for key, seen in self.status.positions.items():
            now = positions.get(key, Position(seen.topic_id, 0))
            is_read = not topics or is_same_topic(topics.get(key.rpartition(":")[0], ""), seen.topic_id)
            if is_read and now.place < seen.place and now.rewinds <= seen.rewinds:
                return True
        return False
