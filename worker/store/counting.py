"""A batch's events into one transaction: the join, and one journal entry for all that they change."""

import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Ints
from worker.schema.batch import EVENT, IMPRESSION, Events, Partition, Position, position_of
from worker.store import join_table, journal
from worker.store.catalog import Catalog
from worker.store.join import REPORT, Reports, join
from worker.store.join_table import JoinTable
from worker.store.journal import DELAY, DELTA, Entry, Rows
from worker.store.lease import Lease

_SPARE_DECISIONS = 50_000  # about a megabyte


class Accepted(NamedTuple):
    """Events that count. Their `cell` is the store's number, and their `id` is salted by experiment."""

    events: Events
    experiment_of: Ints  # by event, a place in `experiments`
    experiments: list[str]


NOTHING = Accepted(np.zeros(0, EVENT), np.zeros(0, np.intp), [])


def watermark(partitions: list[Partition], positions: dict[str, Position]) -> int:
    """The slowest partition's clock. One that is unread, or of a topic since made anew, holds all back."""
    return min(((at.clock if (at := position_of(each, positions)) else 0) for each in partitions), default=0)


def count(
    catalog: Catalog, lease: Lease, accepted: Accepted, watermark: int, counters: Mapping[str, int]
) -> bool:
    """Commits the events with the lease's other writes. True if the join table needs more upkeep."""
    events, now = accepted.events, time.time()
    window = catalog.windows.longest_since(watermark)
    joined = events if events["joined"].all() else events.compress(events["joined"])
    if len(joined) and joined["stamp"].min() < now - window / 2 - 5:
        lease.meta["backlog"] = str(int(now))
        lease.writes.append(("HSET", lease.keys["meta"], "backlog", int(now)))

    table = JoinTable(lease, _horizon(lease, watermark, window, now), window)
    stored = table.take(joined["id"])
    deltas, delays, rows, added = _plain(events), np.zeros(0, DELAY), stored, dict(counters)
    if len(joined):
        reports = join_table.decode(stored, partial(_first_cells, lease, accepted))
        outcome = join(reports, _reports(joined), catalog.windows.at, catalog.names.names_of)
        deltas = journal.concatenate([deltas, outcome.deltas], DELTA)
        delays, rows, added = outcome.delays, join_table.encode(outcome.reports), added | outcome.counters
    added["unmatched"] = table.put(rows)
    added["waiting"] = added.get("waiting", 0) - added["unmatched"]

    if len(deltas) or len(delays):
        deltas = journal.merged(deltas)
        is_cut = catalog.cut_edges.locate(deltas)[1]
        counted, cut = journal.pack(deltas.compress(~is_cut)), journal.pack(deltas.compress(is_cut))
        lease.writes.append(journal.append(lease.keys, Entry(lease.now, counted, cut, journal.pack(delays))))
    lease.writes += [
        ("HINCRBY", lease.keys["counters"], name, amount) for name, amount in added.items() if amount
    ]
    lease.commit()
    return table.has_work


def _horizon(lease: Lease, watermark: int, window: float, now: float) -> int:
    """Reports retained from before this second can be needed by no unread record."""
    # Old records may be a backfill whose other half is still being written: keep them while that is cheap.
    is_backfill = now < int(lease.meta.get("backlog", 0)) + window
    if is_backfill and int(lease.meta.get("join_decisions", 0)) <= _SPARE_DECISIONS:
        return 0
    grace = window / 20 + 2  # a record reaches Kafka a little after its timestamp
    return max(int(watermark - window - grace), 0)


def _plain(events: Events) -> Rows:
    plain = events.compress(~events["joined"])
    times, reward = plain["count"], plain["reward"]
    shown = times * (plain["kind"] == IMPRESSION)
    return journal.deltas_of(plain["cell"], plain["time"], shown, times * reward, times * reward**2, 0)


def _reports(joined: Events) -> Reports:
    reports = np.zeros(len(joined), REPORT)
    reports["key"], reports["time"], reports["reward"] = joined["id"], joined["time"], joined["reward"]
    reports["retained_from"], reports["is_reward"] = joined["stamp"], joined["kind"] != IMPRESSION
    reports["cell"] = joined["cell"] * ~reports["is_reward"]
    return reports


def _first_cells(lease: Lease, accepted: Accepted, keys: NDArray[np.uint64]) -> Ints:
    """A migrated row does not say whose it is. Only the event with the same key does."""
    order = accepted.events["id"].argsort()
    owners = accepted.experiment_of[order[accepted.events["id"][order].searchsorted(keys)]]
    distinct, inverse = np.unique(owners, return_inverse=True)
    firsts = lease.session.hmget(
        lease.keys["migrated"], [accepted.experiments[at] for at in distinct.tolist()]
    )
    return np.array([int(first or 0) for first in firsts])[inverse]
