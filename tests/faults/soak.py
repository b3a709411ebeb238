"""Millions of events through three replicas under random faults: `make soak`.

The traffic is wide, and its names change: each round has a new creative and a campaign of its own, which is
then purged. The first fault is a rolling upgrade from 0.1.0, with kills.

The seed repeats the traffic and the faults, though not their timing to the millisecond.
"""

import logging
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import click

from tests.faults import harms
from tests.faults.rig import EXPERIMENTS, Feed, children, command, metric, read_counter
from tests.support import Site, eventually, model
from tests.support.release import serve_old
from worker.sandbox.servers import Kafka, Redis

SLICES = 10  # of a round's traffic: the fault begins within the first half and ends within the second
GROWTH = 1.25  # allowed to the worker, in the second half of the run
WIDE = [f"slot-{number}" for number in range(200)]
# What Redis may hold at rest, in bytes: itself, each cell, and each minute in which a cell had impressions.
REDIS_ITSELF, A_CELL, A_CELLS_MINUTE = 3_000_000, 600, 32


class ChurningFeed(Feed):
    """Half of the traffic is of a few experiments, and half is spread over many."""

    def __init__(self, site, seed):
        super().__init__(site, seed=seed)
        self._minutes, self.round = set(), 0

    def send(self, decisions):
        campaign, creatives = f"campaign-{self.round}", [f"creative-{self.round + n}" for n in range(3)]
        for self.experiments, arms in (([*EXPERIMENTS, campaign], [*"abcde", *creatives]), (WIDE, "abcde")):
            super().send(decisions // 2 + 1, arms=arms)
        self.experiments = [*EXPERIMENTS, campaign, *WIDE]

    def expect(self, traffic):
        super().expect(traffic)
        self._minutes.update((model.cell_of(event), at // 60) for _, at, event in traffic if "arm" in event)

    def next_round(self, worker):
        campaign, self.round = f"campaign-{self.round}", self.round + 1
        worker.call("DELETE", f"/v1/experiments/{campaign}", purge="true")
        self.counts = {cell: sums for cell, sums in self.counts.items() if cell[0] != campaign}
        self._minutes = {each for each in self._minutes if each[0][0] != campaign}

    def redis_bound(self):
        return (REDIS_ITSELF + A_CELL * len(self.counts) + A_CELLS_MINUTE * len(self._minutes)) / 1e6


def child_killed(worker):
    for child in eventually(lambda: children(worker))[-1:]:
        child.kill()
    return lambda: None


def scripts_flushed(redis):
    command(redis, "SCRIPT", "FLUSH")
    return lambda: None


def connections_cut(redis):
    command(redis, "CLIENT", "KILL", "TYPE", "normal")
    return lambda: None


# The weight of each harm, by its victim. An emptied Redis is rare because all is then read again.
FAULTS = {
    "replica": {harms.killed: 15, harms.stopped: 10, harms.frozen: 15, child_killed: 8},
    "redis": dict.fromkeys([*harms.OUTAGES, harms.rolled_back, scripts_flushed, connections_cut], 6)
    | {harms.emptied: 2},
    "kafka": {harms.killed: 2, harms.stopped: 2, harms.frozen: 4},
}


def footprint(worker, redis):
    processes = children(worker)
    return {
        "worker, MB": sum(each.memory_info().rss for each in processes) / 1e6,
        "worker, files": sum(each.num_fds() for each in processes),
        "Redis, MB": command(redis, "INFO", "memory")["used_memory"] / 1e6,
    }


def rolling_upgrade(feed, redis, decisions):
    """Returns three replicas of this release. The first is killed once, while it converts the store."""
    site = feed.site
    old = [serve_old(site) for _ in range(2)]
    old[0].declare("home", "abcde")
    feed.send(decisions)
    eventually(lambda: metric(old[0], "events_read_total"), feed.events)
    first = site.serve(wait=False)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(feed.send, decisions)
        eventually(lambda: command(redis, "HEXISTS", f"{site.settings.namespace}:{{1}}:meta", "hold"))
        first.kill()
        sending.result()
    workers = [site.serve() for _ in range(2)]
    for replica in old:
        feed.send(decisions // 10)
        replica.select_many(10, "home")
        replica.stop()
    first.start()
    feed.check(*workers, first.wait_ready())
    eventually(lambda: not command(redis, "KEYS", "*}:rows:*"), timeout=120)
    return [*workers, first]


def one_round(feed, steady, goal, harm, victim, rng):
    begin, end, pause = (
        rng.randrange(SLICES // 2),
        rng.randrange(SLICES // 2, SLICES),
        rng.choice([0, 1, 4, 8]),
    )
    before = feed.events
    for number in range(1, SLICES + 1):
        while (missing := before + (goal - before) * number // SLICES - feed.events) > 0:
            feed.send(missing * 2 // 3 + 1)
        if number == begin + 1:
            mend = harm(victim)
        # Traffic waits for Kafka: half of a slice must not come more than a window after the other.
        if number == (begin + 1 if isinstance(victim, Kafka) else end + 1):
            time.sleep(pause)
            steady.select_many(10, "home")
            mend()
    eventually(lambda: read_counter(feed.site, "events") >= feed.events, timeout=900)


@click.command()
@click.option("--events", default=5_000_000, show_default=True)
@click.option("--faults", default=100, show_default=True, type=click.IntRange(4))
@click.option("--seed", default=1, show_default=True)
@click.option("--shards", default=2, show_default=True)
def main(events, faults, seed, shards):
    logging.getLogger("kafka").addHandler(logging.NullHandler())
    rng, began, at_rest = random.Random(seed), time.monotonic(), []
    weights = {(kind, harm): weight for kind, some in FAULTS.items() for harm, weight in some.items()}
    plan = rng.choices(list(weights), list(weights.values()), k=faults)
    options = {"shards": shards, "attribution_window": "20s"}
    with Kafka() as kafka, Redis() as redis, Site(kafka.address, redis.url, **options) as site:
        feed = ChurningFeed(site, seed)
        for topic in ("impressions", "rewards"):
            site.create_topic(topic)
        try:
            # One replica is never harmed itself: only a process that lives long can show a leak.
            steady, *others = workers = rolling_upgrade(feed, redis, events // faults // 4)
            click.echo(
                f"    {time.monotonic() - began:5.0f} s  {'upgrade from 0.1.0':22} {feed.events:9,} exact"
            )
            for number, (kind, harm) in enumerate(plan, 1):
                victim = {"replica": rng.choice(others), "redis": redis, "kafka": kafka}[kind]
                one_round(feed, steady, events * number // faults, harm, victim, rng)
                feed.check(steady, asked=[*EXPERIMENTS, *WIDE[number % 20 :: 20]])
                feed.next_round(steady)
                if number * 4 // faults > len(at_rest):
                    # Under traffic the join state follows the rate, and that follows the machine's load.
                    eventually(lambda: metric(steady, "join_decisions"), 0, timeout=120)
                    at_rest.append(footprint(steady, redis) | {"its bound, MB": feed.redis_bound()})
                sizes = "  ".join(f"{name} {size:.1f}" for name, size in footprint(steady, redis).items())
                fault = f"{kind} {harm.__name__.replace('_', ' ')}"
                seconds = time.monotonic() - began
                click.echo(f"{number:3} {seconds:5.0f} s  {fault:22} {feed.events:9,} exact  {sizes}")
            feed.check(*(worker.wait_ready() for worker in workers))
            assert metric(steady, "process_restarts_total") == 0
        except Exception:
            for worker in site.workers:
                click.echo(f"\nThe log of {worker.url} ends:\n{worker.log[-5000:]}", err=True)
            raise
    click.echo(
        f"Exact: {feed.events:,} events, seed {seed}, faults {dict(Counter(kind for kind, _ in plan))}"
    )
    for name in at_rest[0]:
        click.echo(
            f"{name}, at rest after each quarter: " + ", ".join(f"{each[name]:.1f}" for each in at_rest)
        )
    if any(at_rest[-1][name] > GROWTH * at_rest[1][name] for name in ("worker, MB", "worker, files")):
        sys.exit("The worker's memory is not flat.")
    if any(each["Redis, MB"] > each["its bound, MB"] for each in at_rest):
        sys.exit("Redis's memory is past its bound.")


if __name__ == "__main__":
    main()
