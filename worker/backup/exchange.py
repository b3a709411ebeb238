"""Bringing a store and the experiments topic level with each other.

A staging copy under production's namespace looks just like production after the loss of Redis. So any empty
store reads the topic, but a store writes it only if it was the first, if it took the owner's place in the
same Redis, or if an operator claims the topic for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from worker.backup.records import START, Claim, Contents, Values, is_part, values_of
from worker.backup.standing import Standing, first_standing, save_standing, stored_standing
from worker.backup.topic import ExperimentsTopic
from worker.schema import facts as said
from worker.schema.facts import STORE, Fact, Facts
from worker.store.catalog import Catalog
from worker.store.session import StaleError
from worker.store.store import Store

log = structlog.get_logger()


class Exchange:
    """Call `restore`, then `copy`. After a KafkaError or an UnavailableError, begin again."""

    def __init__(self, store: Store, is_passing: bool = False) -> None:
        """One that `is_passing` belongs to a command, which may have been given no Kafka or the wrong one.

        It decides nothing on the store's behalf, and takes in only the store's own facts.
        """
        self._store, self._is_passing = store, is_passing
        self._watched = [catalog.watch() for catalog in store.catalogs]
        self._identity: dict[str, str] = {}  # the store's, at the last look
        self._known_ids: set[str] = set()  # those that it has had while this process ran
        self._standing = Standing("", "empty")
        self._compared: tuple[Contents, Claim] | None = None
        self._seen: dict[str, list[Facts]] = {}  # what the catalogs held at the last look
        self._unchecked: set[str] = set()  # the experiments in which the topic may differ from the store
        self.restored = 0  # how many facts the store has got from the topic

    @property
    def is_unread(self) -> bool:
        return self._standing.kind == "empty"

    def has_news(self) -> bool:
        """Whether the store has changed since the last look. It asks no server."""
        changed: set[str] = set()
        for catalog, names in zip(self._store.catalogs, self._watched, strict=True):
            if names:
                with catalog.lock:
                    changed |= names
                    names.clear()
        # The catalogs also tell of new cells, which are no facts.
        news = {name: held for name in changed if (held := self._held(name)) != self._seen.get(name, [])}
        self._seen |= news
        self._unchecked |= news.keys()
        return bool(news) or self._identity != self._store.catalogs[0].identity

    def look_at_store(self) -> None:
        self._store.catalogs[0].sync()
        identity = dict(self._store.catalogs[0].identity)
        if identity != self._identity:
            self._identity = identity
            self._known_ids |= {identity["id"], *identity.get("replaces", "").split()}
            self._unchecked.add(STORE)
        if stored := stored_standing(self._store):
            self._standing = stored
        else:
            is_remembered = self._standing.store == identity["id"]
            self._save(self._standing if is_remembered else first_standing(self._store))

    def restore(self, topic: ExperimentsTopic) -> None:
        """Gives the store what it lacks, if it owns the topic or began empty."""
        topic.read()
        self.look_at_store()
        me, owner = self._identity["id"], topic.contents.owner
        if owner and owner.store == me:
            self._take_in(topic.contents, owner)
            self._become(Standing(me, "original"))
        elif owner and self.is_unread and not self._is_passing:
            self._take_in(topic.contents, owner)
            self._become(Standing(me, "copy", owner.store))
        elif owner and self._standing.kind == "original":
            self._become(Standing(me, "copy"))
        elif not owner and self.is_unread:
            self._become(Standing(me, "original"))

    def copy(self, topic: ExperimentsTopic, claim: bool = False) -> bool:
        """Gives the topic what it lacks. False if this store may not write it."""
        if new := self._claim(topic.contents.owner, claim):
            if not topic.exists:
                topic.create()
            topic.write({said.key_of(STORE, subject): value for subject, value in new.values().items()})
            self.restore(topic)
        # What was written is read back: another writer may have got a later fact in just before.
        while (owner := topic.contents.owner) and owner.store == self._identity["id"]:
            if not self._write_differences(topic, owner):
                return True
            self.restore(topic)
        return False

    def _claim(self, owner: Claim | None, is_ordered: bool) -> Claim | None:
        me = self._identity["id"]
        if not owner:
            # Where a worker has been, the topic is the worker's to begin.
            is_first = self._standing.kind != "copy" and not (
                self._is_passing and stored_standing(self._store)
            )
            return Claim(me) if is_first or is_ordered else None
        if owner.store == me or not (is_ordered or owner.store in self._known_ids):
            return None
        log.warning("Taking over the experiments topic", store=me, from_store=owner.store)
        inherits = (owner.store, *owner.inherits) if self._standing.heir_of == owner.store else ()
        return Claim(me, owner.revision + 1, inherits)

    def _take_in(self, contents: Contents, owner: Claim) -> None:
        if self._compared != (contents, owner):
            contents.changed |= contents.last.keys()
            self._unchecked |= {name for catalog in self._store.catalogs for name in list(catalog.facts)}
            self._compared = (contents, owner)
        news: dict[Catalog, dict[str, Facts]] = {}
        for name in contents.changed:
            facts = contents.facts(name, owner)
            if (start := facts.pop(START, None)) and "start" not in self._identity:
                with self._unreplaced(self._store.catalogs[0]) as catalog:
                    catalog.start_time(float(start.value))
            for catalog in self._catalogs_of(name):
                if said.merge(mine := catalog.facts.get(name, {}), facts) != mine:
                    news.setdefault(catalog, {})[name] = facts
        for catalog, some in news.items():
            catalog.sync()  # most news from the topic is in Redis already
            with self._unreplaced(catalog):
                before = {name: catalog.facts.get(name, {}) for name in some}
                catalog.merge(some)
                count = sum(len(catalog.facts.get(name, {}).items() - before[name].items()) for name in some)
            if count:
                self.restored += count
                log.warning("Took what Redis lacked from the experiments topic", facts=count)
        self._unchecked |= contents.changed
        contents.changed.clear()

    def _write_differences(self, topic: ExperimentsTopic, owner: Claim) -> bool:
        """False if there were none."""
        self.has_news()
        # Redis had each fact before the topic did, so after this the catalogs know all that was read.
        for catalog in {catalog for name in self._unchecked for catalog in self._catalogs_of(name)}:
            catalog.sync()
        # In this order, so that a write that stops halfway takes nothing away that is still needed.
        parts, entries, tombstones = (dict[bytes, bytes | None]() for _ in range(3))
        for name in self._unchecked:
            wanted, last = self._wanted(name, owner), topic.contents.last[name]
            for subject, value in wanted.items():
                if last.get(subject) != value:
                    (parts if is_part(subject) else entries)[said.key_of(name, subject)] = value
            tombstones |= {said.key_of(name, subject): None for subject in last.keys() - wanted.keys()}
        for records in (parts, entries, tombstones):
            topic.write(records)
        self._unchecked.clear()
        return bool(parts or entries or tombstones)

    def _wanted(self, name: str, owner: Claim) -> Values:
        facts: Facts = {}
        for catalog in self._catalogs_of(name):
            with self._unreplaced(catalog):
                facts = said.merge(facts, catalog.facts.get(name, {}))
        if name != STORE:
            return values_of(owner.store, facts)
        if start := self._identity.get("start"):
            facts[START] = Fact(0, start.encode())
        return values_of(owner.store, facts) | owner.values()

    def _catalogs_of(self, name: str) -> list[Catalog]:
        return self._store.catalogs if name == STORE else [self._store.catalog_of(name)]

    def _held(self, name: str) -> list[Facts]:
        return [facts for catalog in self._catalogs_of(name) if (facts := catalog.facts.get(name))]

    @contextmanager
    def _unreplaced(self, catalog: Catalog) -> Iterator[Catalog]:
        """An import may come at any moment, and the two stores' facts must not mix."""
        with catalog.lock:
            if catalog.identity.get("imported") != self._identity.get("imported"):
                raise StaleError("an import has replaced the store")
            yield catalog

    def _become(self, standing: Standing) -> None:
        if standing != self._standing:
            self._save(standing)

    def _save(self, standing: Standing) -> None:
        if not self._is_passing:
            save_standing(self._store, standing)
        self._standing = standing
