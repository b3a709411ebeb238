"""Following a shard: each look costs what has changed, not what is stored."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import msgspec

from worker.schema.batch import Position, is_same_topic
from worker.schema.definitions import Record
from worker.store.catalog import Catalog
from worker.store.rows import Rows

_ROWS_A_CALL, _EXPERIMENTS_A_CALL = 2000, 100
_START = ("none", "0")
_decode = msgspec.json.Decoder(list[dict[str, str]]).decode


class Page(NamedTuple):
    experiment: str
    rows: Rows
    is_first: bool  # what was known of the experiment is void
    is_last: bool  # the reader has caught up with it


@dataclass
class Standing:
    """The shard as a whole."""

    meta: dict[str, str] = field(default_factory=dict)
    positions: dict[str, Position] = field(default_factory=dict)
    counters: dict[str, str] = field(default_factory=dict)
    writers: int = 0  # serving processes that have selected lately


class Follower:
    def __init__(self, catalog: Catalog, only: str | None = None) -> None:
        self.catalog = catalog
        self._only = only
        self.standing = Standing()
        # Redis has lost writes, and ingest has not yet read them again. Nothing is handed out meanwhile.
        self.is_rebuilding = False
        self._version = "0"
        self._cursors: dict[str, tuple[str, str]] = {}
        self._with_hours: set[str] = set()
        self._records: dict[str, Record] = {}
        self.unread: dict[str, None] = {}

    def look(self) -> list[Page]:
        """The next pages. Call it again at once while anything is `unread`."""
        try:
            if not self.unread:
                self._hear_news()
            return self._read() if self.unread else []
        except Exception:
            self._start_over()  # who knows what Redis will have when it is back
            raise

    def _start_over(self) -> None:
        self._version, self.unread = "0", {}
        self._cursors = dict.fromkeys(self._cursors, _START)

    def _hear_news(self) -> None:
        news = self.catalog.shard.run("news", {"after": self._version})
        if news:
            meta, offsets, counters = _decode(news[0])
            if meta.get("config") != self.catalog.config:
                self.catalog.sync()
                if not meta:
                    return self._hear_news()
            positions = {key: Position.parse(text) for key, text in offsets.items()}
            self.is_rebuilding = self._is_behind(meta, positions) or (self.is_rebuilding and self._owes_cut())
            if self.is_rebuilding:
                return self._start_over()
            same_life = meta["born"] == self.standing.meta.get("born")
            if self._version != "0" and not (same_life and int(meta["version"]) > int(self._version)):
                self._start_over()
                return self._hear_news()
            names = [name.decode() for name in news[1]] + (
                list(self._cursors) if self._version == "0" else []
            )
            self.unread = dict.fromkeys(name for name in names if self._only in (None, name))
            self._version, self.standing = meta["version"], Standing(meta, positions, counters, news[2])
        if self.catalog.records is not self._records:
            self._records = self.catalog.records
            for name in self._cursors.keys() - self._with_hours:
                if self._needs_hours(name):
                    self._cursors[name], self.unread[name] = _START, None
        return None

    def _is_behind(self, meta: dict[str, str], positions: dict[str, Position]) -> bool:
        if "imported" in meta and meta["id"] != self.standing.meta.get("id"):
            return False
        # Topics that are no longer read, or were made anew, will never get back to where they were.
        topics = dict(each.split(":", 1) for each in meta.get("topics", "").split())
        for key, seen in self.standing.positions.items():
            now = positions.get(key, Position(seen.topic_id, 0))
            is_read = not topics or is_same_topic(topics.get(key.rpartition(":")[0], ""), seen.topic_id)
            if is_read and now.place < seen.place and now.rewinds <= seen.rewinds:
                return True
        return False

    def _owes_cut(self) -> bool:
        """A cut that was put back, and that ingest has not yet made again."""
        shard = self.catalog.shard
        return bool(shard.call("zcount", shard.keys["due"], 0, 0))

    def _needs_hours(self, name: str) -> bool:
        definition = self.catalog[name].definition
        return definition is not None and definition.half_life is not None

    def _read(self) -> list[Page]:
        shard, pages = self.catalog.shard, []
        names = list(islice(self.unread, _EXPERIMENTS_A_CALL))
        known = [self._cursors.get(name, _START) for name in names]
        arguments = {"experiments": known, "limit": _ROWS_A_CALL, "version": self._version}
        answers = shard.run("read", arguments | {"born": self.standing.meta["born"]}, experiments=names)
        for name, cursor, (epoch, reached, is_more, fields, values) in zip(
            names, known, answers, strict=False
        ):
            self._cursors[name] = (epoch.decode(), reached.decode())
            if is_first := epoch.decode() != cursor[0]:
                self._with_hours.discard(name)
                if self._needs_hours(name):
                    self._with_hours.add(name)
                    hours = Rows.of(shard.scan(shard.keys.of_experiment(name)["hours"]))
                    pages.append(Page(name, hours, is_first=True, is_last=False))
                    is_first = False
            pages.append(Page(name, Rows(fields, values), is_first, not is_more))
            if not is_more:
                del self.unread[name]
        return pages
