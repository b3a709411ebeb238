"""A shard's chores. Each is a generator of short steps, and any process may take up one that another left."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Protocol

from worker.errors import UnavailableError, UserError
from worker.store import history, recount
from worker.store.catalog import Catalog
from worker.store.fold import Fold
from worker.store.history import Ages
from worker.store.lease import Lease
from worker.store.publish import Publishing
from worker.store.retire import retire
from worker.store.selections import forget_old_writers

Steps = Iterator[None]
FOLD_SECONDS = 5
_NEGLECTED_SECONDS = 30


class _Work(Protocol):
    def step(self, lease: Lease) -> bool: ...


def _steps(catalog: Catalog, begin: Callable[[Catalog, Lease], _Work]) -> Steps:
    work = None
    while True:
        with catalog.leased() as lease:
            work = work or begin(catalog, lease)
            if not work.step(lease):
                return
        yield


def publish(catalog: Catalog) -> Steps:
    return _steps(catalog, Publishing)


def fold(catalog: Catalog) -> Steps:
    return _steps(catalog, Fold)


def recount_outdated(catalog: Catalog) -> Steps:
    while catalog.names.outdated and recount.step(catalog):
        yield


def age(catalog: Catalog) -> Steps:
    """Moves minutes into hours and hours into the rest, and drops what has had its time."""

    def ages() -> Ages:
        return Ages.at(time.time(), catalog.in_force.attribution_window)

    with catalog.shard.session() as session:
        due = [period for period in history.periods(session) if period.is_due(ages())]
    for period in due:
        cursor = None
        while cursor != b"0":
            with catalog.leased() as lease:
                cursor = history.widen(lease, period, cursor or b"0", ages(), catalog.cut_edges)
            yield
    with catalog.leased() as lease:
        forget_old_writers(lease)
        lease.commit()
    yield from retire(catalog)


def stand_in(catalogs: list[Catalog], stop: threading.Event) -> None:
    """Does the chores while no ingest process does, so that selections cannot pile up for ever."""
    while not stop.wait(_NEGLECTED_SECONDS / 2):
        for catalog in catalogs:
            with suppress(UnavailableError, UserError):  # the snapshot tells of these
                folded_at = catalog.shard.call("HGET", catalog.shard.keys["meta"], "folded_at")
                if abs(int(catalog.shard.call("TIME")[0]) - int(folded_at or 0)) > _NEGLECTED_SECONDS:
                    # A full Redis allows only the first, which finishes the purges that make room.
                    for chore in (recount_outdated, publish, fold, age):
                        deque(chore(catalog), maxlen=0)
