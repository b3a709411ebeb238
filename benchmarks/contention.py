"""Four ingest processes beside one, on one shard and on a Cluster. `steady` has the method.

Every process writes to every shard, so they may get in each other's way. The one shard takes one experiment.
The Cluster has three primaries and 16 shards, and takes 100 experiments. Nothing is pinned to a core. The
share of commits that are tried again is that of the whole run, by the worker's own metrics.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.figures import Figure
from benchmarks.rig import Bench, Rig
from benchmarks.steady import Side, expiry_kept_up, measure, short_window

_STORES = {"one shard": (1, {}), "a Cluster": (3, {"experiments": 100})}  # primaries, and the traffic's shape


def _percent_retried(rig: Rig) -> float:
    metrics = rig.workers[0].metrics()
    commits, retries = metrics.total("bandit_commits_total"), metrics.total("bandit_commit_retries_total")
    return 100 * retries / commits if commits and retries is not None else math.nan


def contention(bench: Bench) -> Iterator[Figure]:
    with ExitStack() as stack:
        sides = {}
        for store, (primaries, shape) in _STORES.items():
            for processes in (1, 4):
                rig = Rig(bench, primaries=primaries, processes=processes, **short_window(bench, 15))
                stack.enter_context(rig).start_ingest()
                sides[store, processes] = Side(rig, shape)
        measure(bench, [*sides.values()])
        for store in _STORES:
            one, four, name = sides[store, 1], sides[store, 4], f"four processes on {store}"
            yield Figure(f"commits tried again, {name}", _percent_retried(four.rig), "%", most=5)
            yield Figure(f"CPU per event, {name}", four.cost, "µs", "one process", one.cost, most=1.2)
            yield one.rig.longest_call(f"a backlog on {store}")
        yield from expiry_kept_up([*sides.values()])
