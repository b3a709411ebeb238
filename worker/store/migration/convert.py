"""Writing one shard of format 2 from the keys of format 1, which may come from Redis or from an export."""

import time
from collections.abc import Callable, Iterable
from itertools import groupby

import msgspec
import numpy as np

from worker.schema import facts
from worker.schema.definitions import UNDECLARED, Record
from worker.store import history, publish
from worker.store.counts import CELLS_A_BLOCK, TOTALS, Counts
from worker.store.history import Ages
from worker.store.journal import deltas_of
from worker.store.lease import Lease
from worker.store.migration import format1, joins
from worker.store.migration.experiment import OldExperiment
from worker.store.migration.format1 import Marker, OldRecord
from worker.store.names import Names, Page
from worker.store.session import hset, hset_all

Fields = dict[bytes, bytes]
OldPages = Iterable[tuple[str, Fields]]  # each with its key, less the namespace and the shard
LEASE_SECONDS = 10  # how long a conversion that has died keeps the next one waiting
COPIED = ("counters", "offsets", "refused")  # these are alike in both formats
_NEEDED = ("experiment", "joins", *COPIED)
# Fields of format 1's `meta`, and their names in format 2's.
_META = {"size": "join_size", "swept": "join_swept_to"} | {
    field: field for field in ("start", "backlog", "topics", "watermark")
}
_WORDS_A_COMMIT = 2000


def new_meta(marker: Marker) -> dict[str, str]:
    return {new: marker[old] for old, new in _META.items() if old in marker}


class Converter:
    """It writes all but the `meta` and the journal, without which the shard counts as unconverted."""

    def __init__(self, lease: Lease, window: float, beat: Callable[[], None] = lambda: None) -> None:
        """The shard must have no counts of format 2. `beat` is called with each commit."""
        self._lease, self._beat = lease, beat
        self._now = int(time.time())
        self._ages, self._committed_at = Ages.at(self._now, window), time.monotonic()
        self._pages: dict[int, Page | None] = {}

    def convert(self, definitions: Fields, pages: OldPages) -> dict[str, str]:
        """Returns what to add to `new_meta`. An experiment's pages must come together."""
        meta: dict[str, str] = {}
        records = {name.decode(): OldRecord.parse(stored) for name, stored in definitions.items()}
        converted = {name: self._write_facts(name, old) for name, old in records.items()}
        needed = (page for page in self._renewing(pages) if _subject(page[0])[0] in _NEEDED)
        for (kind, name), some in groupby(needed, lambda page: _subject(page[0])):
            fields = (page for _, page in some)
            if kind == "experiment":
                self._write_experiment(OldExperiment(name, converted.get(name, UNDECLARED)), fields)
            elif kind == "joins":
                meta |= self._write_joins(fields)
            else:
                for page in fields:
                    self._lease.writes += hset_all(self._lease.keys[kind], page)
        names = Names()
        names.update(self._pages, (), lambda name: converted.get(name, UNDECLARED))
        self._commit()
        republish(self._lease, names)
        return meta | dict.fromkeys(("facts", "names"), str(time.time_ns() // 1000))

    def _renewing(self, pages: OldPages) -> OldPages:
        for page in pages:
            yield page
            self._commit_if_due()

    def _commit_if_due(self) -> None:
        if _is_large(self._lease) or time.monotonic() > self._committed_at + 1:
            self._commit()

    def _commit(self) -> None:
        self._lease.commit()
        self._committed_at = time.monotonic()
        self._beat()

    def _write_facts(self, name: str, old: OldRecord) -> Record:
        record = old.converted()
        said = facts.changes_to({}, facts.values_of(record), old.revision)
        values = {facts.key_of(name, subject): bytes(fact) for subject, fact in said.items()}
        self._lease.writes += hset_all(self._lease.keys["facts"], values)
        self._commit_if_due()
        return record

    def _write_experiment(self, experiment: OldExperiment, pages: Iterable[Fields]) -> None:
        for page in pages:
            experiment.add(page)
        lease, keys, name = self._lease, self._lease.keys, experiment.name
        lease.writes.append(("HSET", keys["migrated"], name, len(self._pages) * CELLS_A_BLOCK))
        if (old_keys := format1.by_arm(keys, name)) != keys.by_arm(name):
            lease.writes += [("UNLINK", key) for key in old_keys]
        for piece in experiment.pieces(self._ages, self._now):
            blocks = range(len(self._pages), len(self._pages) + len(piece.pages))
            self._pages.update(zip(blocks, piece.pages, strict=True))
            piece.buckets["cell"] += blocks[0] * CELLS_A_BLOCK
            if len(piece.buckets):
                history.add(lease, piece.buckets, self._ages)
            lease.writes += hset(keys["counts"], blocks, [block.tobytes() for block in piece.blocks])
            lease.writes += hset(keys["names"], blocks, map(msgspec.msgpack.encode, piece.pages))
            self._commit()

    def _write_joins(self, pages: Iterable[Fields]) -> dict[str, str]:
        rows, decisions, is_seen = 0, 0, np.zeros(0, bool)  # a scan may give a bucket twice
        for page in pages:
            numbers = np.frombuffer(b"".join(page), "<u4")
            if numbers.max() >= len(is_seen):
                is_seen = np.append(is_seen, np.zeros(int(numbers.max()) + 1, bool))
            new = [field for field, seen in zip(page, is_seen[numbers].tolist(), strict=True) if not seen]
            is_seen[numbers] = True
            if new:
                converted = joins.convert([page[field] for field in new])
                self._lease.writes += hset(self._lease.keys["joins"], new, converted.buckets)
                rows, decisions = rows + converted.rows, decisions + converted.decisions
        return {"join_rows": str(rows), "join_decisions": str(decisions)}


def _subject(key: str) -> tuple[str, str]:
    kind, _, name = key.partition(":")
    return ("experiment" if kind in ("rows", "hours") else kind), name


def _is_large(lease: Lease) -> bool:
    return sum(map(len, lease.writes)) >= _WORDS_A_COMMIT


def republish(lease: Lease, names: Names) -> None:
    """Writes the two documented hashes anew from the stored counts, which must hold the whole journal."""
    counts = Counts()
    counts.load(lease.session, sorted(names.pages))
    cells = np.flatnonzero(names.until[:, 0])
    totals = counts.blocks["sums"][..., TOTALS].reshape(-1, 3)[cells]
    for name, arms in publish.by_arm(names, deltas_of(cells, 0 * cells, *totals.T, 0)).items():
        for key, sums in zip(lease.keys.by_arm(name), zip(*arms.values(), strict=True), strict=True):
            values = [int(each) if each.is_integer() and abs(each) < 2**53 else each for each in sums]
            lease.writes += [("UNLINK", key), *hset(key, arms, values)]
        if _is_large(lease):
            lease.commit()
    lease.commit()
