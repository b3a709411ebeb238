"""Quix Streams, exactly once: dedupe, join and count in its RocksDB state, with changelog topics.

It is given its best case. The topics come keyed by decision id, and each partition keeps its own counts,
so nothing goes through a repartition topic. The totals are copied to Redis at each checkpoint.
"""

import gc
import os
from collections import Counter
from datetime import timedelta

import redis
from quixstreams import Application, message_context
from quixstreams.sinks import BaseSink

WINDOW_MS = 1000 * int(os.environ["BANDIT_ATTRIBUTION_WINDOW"].removesuffix("s"))
KEPT = timedelta(milliseconds=WINDOW_MS)
namespace, store = os.environ["BANDIT_NAMESPACE"], redis.Redis.from_url(os.environ["BANDIT_REDIS"])
totals = {}


def join(event, key, at, headers, state):
    """What the event adds, if anything: experiment, arm, impressions, reward."""
    experiment = event["experiment"]
    decision = state.get(experiment) or {"early": []}
    added = None
    if "arm" in event:
        if "arm" in decision:
            return None
        best = max((reward for then, reward in decision["early"] if abs(then - at) <= WINDOW_MS), default=0)
        decision, added = {"arm": event["arm"], "at": at, "best": best}, (experiment, event["arm"], 1, best)
    elif "arm" not in decision:
        decision["early"].append((at, event["reward"]))
    elif abs(at - decision["at"]) <= WINDOW_MS and event["reward"] > decision["best"]:
        added = experiment, decision["arm"], 0, event["reward"] - decision["best"]
        decision["best"] = event["reward"]
    else:
        return None
    state.set(experiment, decision, ttl=KEPT)
    return added


def count(added, state):
    experiment, arm, impressions, reward = added
    before = state.get(arm, (0, 0))
    state.set(arm, after := (before[0] + impressions, before[1] + reward))
    totals[experiment, arm, message_context().partition] = after


class Totals(BaseSink):
    def add(self, *args, **kwargs):
        pass

    def flush(self):
        sums, pipeline = Counter(), store.pipeline()
        for (experiment, arm, _), (impressions, rewards) in totals.items():
            sums.update(
                {(f"impressions:{experiment}", arm): impressions, (f"rewards:{experiment}", arm): rewards}
            )
        for (key, arm), value in sums.items():
            pipeline.hset(f"{namespace}:{{0}}:{key}", arm, value)
        pipeline.execute()


app = Application(
    os.environ["BANDIT_KAFKA"],
    consumer_group=namespace,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=2,
    state_dir=os.environ["SCRATCH"],
    loglevel="WARNING",
)
impressions, rewards = (
    app.dataframe(app.topic(f"{namespace}.{name}")) for name in ("impressions", "rewards")
)
added = impressions.concat(rewards).apply(join, stateful=True, metadata=True).filter(bool)
# State is kept by key. This changes the key within the partition, where `group_by` would go through Kafka.
by_experiment = added.stream.add_transform(lambda value, _, at, headers: (value, value[0], at, headers))
added.__dataframe_clone__(stream=by_experiment).update(count, stateful=True).sink(Totals())
gc.freeze()
gc.set_threshold(200_000)
print("ready", flush=True)
app.run()
