"""Writing a serving process's selections to the journal, so that each counts once however often it is sent."""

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


class Selected(NamedTuple):
    experiment: str
    segment: str
    arm: str
    selections: int
    # The arm's pending pulls as this process saw them: their mark, its impressions, and how many settled.
    mark: float
    impressions: float
    settled: float


class Flusher:
    """Flushes are numbered, and Redis holds the number and the time of each writer's last."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._admission = catalog, Admission(catalog)
        self.writer = new_token()
        self._flushes, self._last = 0, ""
        self.waiting: list[Selected] = []

    def send(self, now: float) -> None:
        """What fails stays `waiting`, to be sent again under the same number."""
        catalog = self._catalog
        while self.waiting:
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
        """The rows; the selections that a cap keeps out; and the revision of the names that the rows go by."""
        catalog = self._catalog
        cells = [(experiment, arm, segment, "") for experiment, segment, arm, *_ in self.waiting]
        with catalog.lock:
            found, revision = list(map(catalog.names.numbers.get, cells)), catalog.names_revision  # type: ignore[arg-type]
        if None in found:
            with catalog.leased(patience=_PATIENCE) as lease:
                admitted = self._admission.of_selections(lease, list(map(Cell._make, cells)), now)
                found, revision = [each.number for each in admitted], catalog.names_revision
        numbers, values = np.array(found), np.array([each[3:] for each in self.waiting], float)
        # Segments that are past a cap share one cell.
        distinct, first, inverse = np.unique(numbers, return_index=True, return_inverse=True)
        rows = np.empty(len(distinct), SELECTED)
        rows["cell"], rows["selections"] = distinct.clip(0), np.bincount(inverse, values[:, 0])
        rows["mark"], rows["impressions"], rows["settled"] = values[first, 1:].T
        return rows.compress(distinct >= 0), int(values[numbers < 0, 0].sum()), revision


def forget_old_writers(lease: Lease) -> None:
    """A writer's last number is needed only while it might send that flush again."""
    flushes = lease.session.read("flushes").items()
    gone = [writer for writer, last in flushes if int(last.split()[1]) < lease.now - _REMEMBERED_SECONDS]
    lease.writes += hdel(lease.keys["flushes"], gone)
