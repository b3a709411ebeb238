"""What the counts must be, in plain Python that shares nothing with the worker; and traffic to count."""

import random
import time
import uuid
from collections import defaultdict
from typing import NamedTuple


class Sent(NamedTuple):
    topic: str  # "impressions" or "rewards"
    at: float  # the record's timestamp, in seconds
    event: dict


def cell_of(event):
    return event["experiment"], str(event["arm"]), event.get("segment", ""), event.get("group", "")


def expected(traffic, window=3600):
    """`{(experiment, arm, segment, group): (impressions, reward_sum)}` for traffic without conflicts."""
    counts, shown, paid = defaultdict(lambda: [0, 0]), defaultdict(list), defaultdict(list)
    for topic, at, event in traffic:
        decision, ms = (event["experiment"], event.get("decision_id")), round(at * 1000)
        if decision[1] is None:
            amount = event.get("event_count", 1) * event.get("reward", 1)
            counts[cell_of(event)][topic == "rewards"] += amount
        elif topic == "impressions":
            shown[decision].append((ms, cell_of(event)))
        else:
            paid[decision].append((ms, event["reward"]))
    for decision, reports in shown.items():
        rewards, opened = paid[decision], None
        for ms, cell in sorted(reports):
            if opened is None or ms - opened > window * 1000:
                opened = ms
                counts[cell][0] += 1
                counts[cell][1] += max((r for at, r in rewards if abs(at - ms) <= window * 1000), default=0)
                rewards = [(at, r) for at, r in rewards if abs(at - ms) > window * 1000]
    return {cell: tuple(sums) for cell, sums in counts.items()}


def by_arm(counts, experiment, segment=None, group=None):
    """`{arm: (impressions, reward_sum)}`, as `Worker.counts` gives it; of one segment or group if named."""
    arms = {}
    for (name, arm, its_segment, its_group), (impressions, rewards) in counts.items():
        if name == experiment and segment in (None, its_segment) and group in (None, its_group):
            before = arms.get(arm, (0, 0))
            arms[arm] = (before[0] + impressions, before[1] + rewards)
    return arms


def traffic(decisions, seed, experiments=("home",), start=None, span=0.0, delay=5.0, arms="abcde"):
    """Decisions spread over `span` seconds from `start`, in order of time.

    It has repeats, early rewards, orphans, plain events, segments and a holdout. A reward or a repeat is at
    most `delay` seconds from its impression. Rewards are quarters, so that their sums are exact.
    """
    rng, sent = random.Random(seed), []
    start = time.time() - span - delay if start is None else start
    for number in range(decisions):
        at = start + span * number / decisions
        names = {"experiment": rng.choice(experiments)}
        cell = {"arm": rng.choice(arms)} | rng.choice([{}, {"segment": "de"}, {"segment": "fr"}])
        cell |= {"group": "holdout"} if rng.random() < 0.1 else {}
        kind = rng.random()
        if kind < 0.1:
            sent.append(Sent("impressions", at, names | cell | {"event_count": rng.randint(1, 3)}))
            sent.append(Sent("rewards", at, names | cell | {"reward": rng.randint(0, 4) / 4}))
            continue
        names["decision_id"] = str(uuid.UUID(int=rng.getrandbits(128)))
        for repeat in range(0 if kind < 0.13 else rng.choices([1, 2], [9, 1])[0]):
            sent.append(Sent("impressions", at + repeat * rng.uniform(0, delay), names | cell))
        for _ in range(rng.choices([0, 1, 2], [7, 2, 1])[0]):
            reward = {"reward": rng.choice([1, 1, 0.5, 0.25])}
            sent.append(Sent("rewards", at + rng.uniform(-delay / 5, delay), names | reward))
    return sorted(sent, key=lambda each: each.at)
