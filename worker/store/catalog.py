"""What a process knows of a shard apart from its counts: its identity, its facts and its cells' names.

Events cannot give the identity and the facts back, so every process puts back those that Redis loses.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import structlog

from worker.schema import facts as said
from worker.schema.batch import Cutoffs, cutoffs_at, parse_positions
from worker.schema.definitions import UNDECLARED, Record
from worker.schema.facts import PURGE, STORE, Fact, Facts
from worker.schema.limits import ARMS_PER_EXPERIMENT
from worker.schema.store_settings import Stored, Windows, in_force
from worker.store import identity as identities
from worker.store.cuts import CutEdges
from worker.store.lease import Lease, leased
from worker.store.mirror import Mirror
from worker.store.names import Names, Page, decode_page
from worker.store.session import Command, Condition, Session
from worker.store.shard import Shard

log = structlog.get_logger()
_EXPERIMENTS_A_WRITE = 100


class Caps(NamedTuple):
    arms: int
    segments: int
    experiments: int
    cells: int


@lru_cache(maxsize=256)
def _purged(purge: Fact) -> Record:
    return said.record_of({PURGE: purge})


class Catalog:
    """Hold `lock` to use `names`, `facts` or a set from `watch`, if other threads use the catalog too."""

    def __init__(self, shard: Shard, identity: identities.Identity) -> None:
        self.shard, self.identity = shard, identity
        self.lock = threading.RLock()
        # By experiment: the latest facts that this process has seen, and the record that they make.
        # Purges pile up, so a record of nothing but a purge is not kept.
        self.facts: dict[str, Facts] = {}
        self._records: dict[str, Record] = {}
        self.in_force = in_force({}, shard.settings.store_defaults())
        self.windows = Windows(self.in_force.attribution_window, {})
        self.names = Names()
        self.cut_edges = CutEdges()
        self._stored: dict[str, Facts] = {}  # the facts that Redis has
        self._unsaved: set[str] = set()  # the experiments of which it may lack some
        self._facts_mirror, self._names_mirror = Mirror("facts"), Mirror("names")
        self._watchers: list[set[str]] = []

    def __getitem__(self, experiment: str) -> Record:
        if record := self._records.get(experiment):
            return record
        purge = self.facts.get(experiment, {}).get(PURGE)
        return _purged(purge) if purge else UNDECLARED

    def records(self) -> Iterator[tuple[str, Record]]:
        """Of each experiment about which anything was said."""
        return ((name, self[name]) for name in list(self.facts) if name != STORE)

    @property
    def stored_settings(self) -> Stored:
        return said.settings_of(self.facts.get(STORE, {}))

    @property
    def names_revision(self) -> str:
        return self._names_mirror.revision or ""

    def caps(self) -> Caps:
        given, share = self.in_force, self.shard.share
        return Caps(
            ARMS_PER_EXPERIMENT, given.max_segments, share(given.max_experiments), share(given.max_cells)
        )

    def watch(self) -> set[str]:
        """A set that gets each experiment whose facts or names change. Take them out as you see to them."""
        with self.lock:
            self._watchers.append(changed := self.facts.keys() | self.names.live.keys())
            return changed

    @contextmanager
    def leased(self, **options: Any) -> Iterator[Lease]:
        """The shard's lease, with the catalog up to date."""
        with leased(self.shard, **options) as lease, self.lock:
            self.sync_on(lease.session, lease.meta)
            if "id" not in lease.meta:  # Redis was empty, and a commit reads the `meta` that was put back
                lease.commit()
            yield lease

    def sync(self) -> None:
        with self.shard.session() as session:
            self.sync_on(session)

    def sync_on(self, session: Session, meta: dict[str, str] | None = None) -> None:
        """Learns what Redis has that is newer, and puts back what it has lost."""
        with self.lock:
            while True:
                meta = meta or session.read("meta")
                identity = identities.adopted(self.identity, meta)
                if identities.is_replaced(self.identity, meta):
                    self._facts_mirror.revision = self._names_mirror.revision = None
                    self._learn({name: {} for name in self.facts})
                self.identity = identity
                if identity.keys() - meta.keys():
                    if "id" not in meta and self._facts_mirror.revision is not None:
                        log.warning("Redis was emptied; putting the store back", shard=self.shard.index)
                    identities.complete(session, identity, meta)
                else:
                    if meta.get("facts", "") != self._facts_mirror.revision:
                        self._pull_facts(session)
                    if not self._unsaved or self._put_back(session):
                        break
                meta = None
            if meta.get("names", "") != self._names_mirror.revision:
                self._pull_names(session)

    def start_time(self, wanted: float) -> float:
        """Where reading starts. The first to ask decides."""
        with self.lock:
            self.identity.setdefault("start", repr(wanted))
            self.sync()
            return float(self.identity["start"])

    def merge(self, facts: Mapping[str, Facts]) -> None:
        """Takes in facts from elsewhere, by experiment, and stores those that are later than Redis's."""
        with self.lock:
            self._learn({name: said.merge(self.facts.get(name, {}), some) for name, some in facts.items()})
            self.sync()

    def add(self, session: Session, experiment: str, facts: Facts) -> None:
        """As `merge`, for facts that are new: Redis has not lost them."""
        with self.lock:
            while True:
                self.sync_on(session)
                merged = said.merge(known := self.facts.get(experiment, {}), facts)
                if merged == known or self._save(session, {experiment: merged}, []):
                    return

    def configure(self, settings: Stored) -> None:
        self.merge({STORE: said.facts_of_settings(settings)})

    def edit(self, experiment: str, change: Callable[[Record], Record], is_default: bool = False) -> Record:
        """`change` is called again if another process gets in between.

        What `is_default` gives way to anything else that was said, should Redis turn out to have lost that.
        """
        return self._edit(experiment, lambda old, *_: change(old), is_default=is_default)

    def remove(self, experiment: str, change: Callable[[Record, int, Cutoffs], Record]) -> Record:
        """An edit that is given its revision, and exactly how far the topics have been counted."""
        return self._edit(experiment, change, needs_cutoffs=True)

    def write_names(self, lease: Lease, pages: dict[int, Page | None]) -> None:
        """Commits the pages, with whatever else the lease has to write."""
        values = {
            b"%d" % block: msgspec.msgpack.encode(page) if page else b"" for block, page in pages.items()
        }
        revision, writes = self._names_mirror.writes(lease.session, values)
        lease.writes += writes
        lease.commit()
        self._names_mirror.revision = revision
        self._changed(pages, ())

    def _edit(
        self,
        experiment: str,
        change: Callable[[Record, int, Cutoffs], Record],
        is_default: bool = False,
        needs_cutoffs: bool = False,
    ) -> Record:
        with self.lock, self.shard.session() as session:
            while True:
                self.sync_on(session)
                offsets = session.read("offsets") if needs_cutoffs else {}
                known = self.facts.get(experiment, {})
                latest = max((fact.revision for fact in known.values()), default=0)
                revision = max(latest + 1, 0 if is_default else int(time.time() * 1000))
                old = self[experiment]
                new = change(old, revision, cutoffs_at(parse_positions(offsets)))
                if new == old:
                    return old
                changes = said.changes_to(
                    known if new.purge == old.purge else {}, said.values_of(new), revision
                )
                unmoved = [(session.keys["offsets"], key, text) for key, text in offsets.items()]
                if self._save(session, {experiment: said.merge(known, changes)}, unmoved):
                    return self[experiment]

    def _put_back(self, session: Session) -> bool:
        """False if there is more to do, or another process got in between."""
        names = list(self._unsaved)[:_EXPERIMENTS_A_WRITE]
        lost = {name: self.facts.get(name, {}) for name in names}
        if lost.keys() - {STORE}:
            log.warning(
                "Redis lost a change to an experiment; putting it back", experiments=len(self._unsaved)
            )
        return self._save(session, lost, []) and not self._unsaved

    def _save(self, session: Session, facts: dict[str, Facts], conditions: list[Condition]) -> bool:
        """It needs no lease, and works on a full Redis too: a pause cannot wait, and a purge makes room."""
        values: dict[bytes, bytes] = {}
        writes: list[Command] = []
        for name, new in facts.items():
            old = self._stored.get(name, {})
            values |= {said.key_of(name, subject): b"" for subject in old.keys() - new.keys()}
            values |= {said.key_of(name, s): bytes(fact) for s, fact in new.items() if fact != old.get(s)}
            is_purge = said.purge_of(new) != said.purge_of(old)
            if is_purge:
                writes += [("UNLINK", key) for key in session.keys.by_arm(name)]
            if is_purge or conditions:  # a batch that is on its way was judged without this
                writes.append(("UNLINK", session.keys["lease"]))
        meta = session.keys["meta"]
        unchanged = [(meta, "facts", self._facts_mirror.revision or ""), (meta, "id", self.identity["id"])]
        revision, logged = self._facts_mirror.writes(session, values)
        if is_saved := session.write_if(unchanged + conditions, writes + logged, even_if_full=True):
            self._facts_mirror.revision = revision
            self._stored |= facts
            self._learn(facts)
        return is_saved

    def _pull_facts(self, session: Session) -> None:
        values, is_whole = self._facts_mirror.pull(session)
        stored: dict[str, Facts] = {name: {} for name in self._stored} if is_whole else {}
        for key, value in values.items():
            name, subject = said.parse_key(key)
            if name not in stored:
                stored[name] = dict(self._stored.get(name, {}))
            if value:
                stored[name][subject] = Fact.parse(value)
            else:
                stored[name].pop(subject, None)
        self._stored |= stored
        self._learn({name: said.merge(self.facts.get(name, {}), some) for name, some in stored.items()})

    def _learn(self, facts: dict[str, Facts]) -> None:
        changed = [name for name, some in facts.items() if some != self.facts.get(name, {})]
        for name, some in facts.items():
            if some == self._stored.get(name, {}):
                self._unsaved.discard(name)
                self._stored[name] = some  # one copy is enough
            else:
                self._unsaved.add(name)
        for name in changed:
            self.facts[name] = facts[name]
            if name == STORE:
                self.in_force = in_force(self.stored_settings, self.shard.settings.store_defaults())
                self.windows = Windows(self.in_force.attribution_window, self.stored_settings)
            elif facts[name].keys() - {PURGE}:
                self._records[name] = said.record_of(facts[name])
            else:
                self._records.pop(name, None)
        self._changed({}, changed)

    def _pull_names(self, session: Session) -> None:
        values, is_whole = self._names_mirror.pull(session)
        pages: dict[int, Page | None] = dict.fromkeys(self.names.pages if is_whole else ())
        pages |= {int(block): decode_page(value) if value else None for block, value in values.items()}
        self._changed(
            {block: page for block, page in pages.items() if page != self.names.pages.get(block)}, ()
        )

    def _changed(self, pages: dict[int, Page | None], experiments: list[str] | tuple[()]) -> None:
        changed = self.names.update(pages, experiments, self.__getitem__)
        for name in changed:
            self.cut_edges.set(name, self[name].cuts, self.names.live.get(name, ()))
        for watcher in self._watchers:
            watcher |= changed
