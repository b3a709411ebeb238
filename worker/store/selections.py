"""Writing a serving process's selections to the journal. Each counts once, however often it is sent."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from worker.schema.batch import Cell
from worker.store import journal
from worker.store.admission import Admission
from worker.store.catalog import Catalog
from worker.store.history import DAY
from worker.store.journal import SELECTED, Entry, Rows
from worker.store.lease import Lease
from worker.store.session import Command, Session, hdel, new_token

_PATIENCE = 0.1  # with the lease, which only a new name needs
_REMEMBERED_SECONDS = 7 * DAY
_MOST_PUT_ASIDE = 100_000  # cells: some 40 MB


class Selected(NamedTuple):
    cell: tuple[str, str, str, str]  # a `Cell`, as a plain tuple, which is quicker to make
    purge: int  # the experiment's last, when they were made
    selections: int
    # The arm's pending pulls as this process saw them: their mark, its impressions, and how many settled.
    seen: Sequence[float]


class Flusher:
    """Flushes are numbered, and Redis holds the number and the time of each writer's last."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._admission = catalog, Admission(catalog)
        self.writer = new_token()
        self._flushes, self._last = 0, ""
        self.waiting: list[Selected] = []
        self._aside: dict[tuple[str, ...], Selected] = {}
        self._overflow = self._waiting_overflow = 0

    def put_aside(self, selected: list[Selected]) -> None:
        """For the next flush, however long Redis is away. Past a limit, only their number is kept."""
        for each in selected:
            if (old := self._aside.get(each.cell)) and old.purge == each.purge:
                each = each._replace(selections=old.selections + each.selections)
            if old or len(self._aside) < _MOST_PUT_ASIDE:
                self._aside[each.cell] = each
            else:
                self._overflow += each.selections

    def begin(self, selected: list[Selected]) -> None:
        """Makes the next flush of these, and of those put aside. Nothing may be `waiting`."""
        self.waiting, self._aside = [*selected, *self._aside.values()], {}
        self._waiting_overflow, self._overflow = self._overflow, 0

    def send(self, now: float, attempts: float = math.inf) -> None:
        """What fails stays `waiting`, to be sent again under the same number."""
        catalog = self._catalog
        while self.waiting and (attempts := attempts - 1) >= 0:
            rows, dropped, names_revision = self._rows(now)
            with catalog.shard.session() as session:
                if not self._write(session, rows, dropped, names_revision, now):
                    self._last = (session.call("HGET", session.keys["flushes"], self.writer) or b"").decode()
                    catalog.sync_on(session)
            if self._last.startswith(f"{self._flushes + 1} "):
                self._flushes, self.waiting = self._flushes + 1, []

    def _write(self, session: Session, rows: Rows, dropped: int, names_revision: str, now: float) -> bool:
        keys, last = session.keys, f"{self._flushes + 1} {int(now)}"
        writes: list[Command] = [
            ("HSET", keys["flushes"], self.writer, last),
            journal.append(keys, Entry(now, selections=journal.pack(rows), writer=self.writer)),
        ]
        if dropped:
            writes.append(("HINCRBY", keys["counters"], "uncounted", dropped))
        conditions = [(keys["flushes"], self.writer, self._last), (keys["meta"], "names", names_revision)]
        if is_written := session.write_if(conditions, writes):
            self._last = last
        return is_written

    def _rows(self, now: float) -> tuple[Rows, int, str]:
        """The rows; the selections that a cap keeps out; and the revision of the names that rows go by."""
        catalog = self._catalog
        with catalog.lock:
            selected, revision = self._since_purge(), catalog.names_revision
            found = list(map(catalog.names.numbers.get, [each.cell for each in selected]))  # type: ignore[arg-type]
        if None in found:
            with catalog.leased(patience=_PATIENCE) as lease:
                selected = self._since_purge()
                admitted = self._admission.of_selections(lease, [Cell(*each.cell) for each in selected], now)
                found, revision = [each.number for each in admitted], catalog.names_revision
        numbers, counts = np.array(found, np.intp), np.array([each.selections for each in selected], float)
        seen = np.fromiter(chain.from_iterable([each.seen for each in selected]), float).reshape(-1, 3)
        # Segments that are past a cap share one cell.
        distinct, first, inverse = np.unique(numbers, return_index=True, return_inverse=True)
        rows = np.empty(len(distinct), SELECTED)
        rows["cell"], rows["selections"] = distinct.clip(0), np.bincount(inverse, counts)
        rows["mark"], rows["impressions"], rows["settled"] = seen[first].T
        return rows.compress(distinct >= 0), int(counts[numbers < 0].sum()) + self._waiting_overflow, revision

    def _since_purge(self) -> list[Selected]:
        """A selection from before a purge would bring its experiment back."""
        purges = {name: self._catalog[name].purge for name in {each.cell[0] for each in self.waiting}}
        return [each for each in self.waiting if purges[each.cell[0]] <= each.purge]


def forget_old_writers(lease: Lease) -> None:
    """A writer's last number is needed only while it might send that flush again."""
    flushes = lease.session.read("flushes").items()
    gone = [writer for writer, last in flushes if int(last.split()[1]) < lease.now - _REMEMBERED_SECONDS]
    lease.writes += hdel(lease.keys["flushes"], gone)
