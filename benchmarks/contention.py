"""Four ingest processes beside one, on one shard and on a Cluster. `steady` has the method.

Every process writes to every shard, so they may get in each other's way. The one shard takes one experiment.
The Cluster has three primaries and 16 shards, and takes 100 experiments. Nothing is pinned to a core. The
share of commits that are tried again is that of the whole run, by the worker's own metrics.
"""

import math
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.rig import CORES, Bench, Rig
from benchmarks.steady import Comparison

_STORES = {"one shard": (1, {}), "a Cluster": (3, {"experiments": 100})}  # primaries, and the traffic's shape


def _percent_retried(rig: Rig) -> float:
    metrics = rig.workers[0].metrics()
    commits, retries = metrics.total("bandit_commits_total"), metrics.total("bandit_commit_retries_total")
    return 100 * retries / commits if commits and retries is not None else math.nan


def contention(bench: Bench) -> Iterator[Figure]:
    for store, (primaries, shape) in _STORES.items():
        with Comparison(bench, window=10, cores=CORES) as comparison:
            one, four = (comparison.add(Rig, shape, primaries=primaries, processes=n) for n in (1, 4))
            comparison.measure()
            name = f"four processes on {store}"
            yield Figure(f"commits tried again, {name}", _percent_retried(four.rig), "%", most=5)
            yield Figure(f"CPU per event, {name}", four.cost, "µs", "one process", one.cost, most=1.2)
            yield one.rig.longest_call(f"a backlog on {store}")
            yield comparison.expiry()
