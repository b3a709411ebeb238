"""Redis memory per decision in the window: the growth of `used_memory`, everything included.

memory, memory-large: a new worker reads decisions that cover the last 50 minutes of a one-hour window, in
arrays of 100. Memory is read once the counts are right and it has stopped changing.

expiry: the mean and the peak of samples, over the decisions of one window. Live traffic runs for three
windows of 20 seconds and the last is sampled; the 2 seconds of grace in expiry weigh far more in so short a
window than in an hour.

expiry-backlog: the same of a backlog of four windows of an hour, sampled throughout. Both parts allow only a
second of lateness, so that decisions are freed when their window ends.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from benchmarks.figures import Figure
from benchmarks.rig import Bench, Rig
from benchmarks.traffic import Traffic

UNIT = "bytes/decision"


def fill(rig: Rig, traffic: Traffic) -> list[int]:
    """Has a new worker read the traffic. Returns the growth of memory, sampled until it is at rest."""
    with rig.writer() as writer:
        rig.write(traffic, writer)
    empty = rig.memory()
    rig.start(roles="ingest", wait=False)
    samples = rig.memory_at_rest()
    rig.check_counts()
    return [sample - empty for sample in samples]


def _full_window(bench: Bench, decisions: int, rewarded: float, most: float | None) -> Iterator[Figure]:
    traffic = Traffic(bench.size(decisions), rewarded=rewarded, array=100, span=3000)
    name = f"{traffic.decisions:,} decisions, {rewarded:.0%} rewarded"
    with Rig(bench) as rig:
        yield Figure(f"Redis memory, {name}", fill(rig, traffic)[-1] / traffic.decisions, UNIT, most=most)
        yield rig.longest_call(name)


def memory(bench: Bench) -> Iterator[Figure]:
    yield from _full_window(bench, 500_000, 0.05, 32)
    yield from _full_window(bench, 500_000, 1, None)


def memory_large(bench: Bench) -> Iterator[Figure]:
    yield from _full_window(bench, 5_000_000, 0.05, 32)


def expiry(bench: Bench) -> Iterator[Figure]:
    window, held = bench.size(20), bench.size(300_000)
    with (
        Rig(bench, attribution_window=f"{window}s", allowed_lateness="1s") as rig,
        rig.writer() as writer,
        ThreadPoolExecutor() as pool,
    ):
        traffic = Traffic(3 * held, array=100, window=window, span=3 * window, is_live=True)
        empty, samples = rig.memory(), []
        rig.start(roles="ingest")
        writing = pool.submit(rig.write, traffic, writer)
        time.sleep(2 * window)
        cpu, counted = rig.cpu(), rig.counted()
        while not writing.done():
            samples.append((rig.memory() - empty) / held)
            time.sleep(0.1)
        cost = 1e6 * (rig.cpu() - cpu) / (rig.counted() - counted)
        writing.result()
        rig.wait()
        rig.check_counts()
        yield Figure("Redis memory, live with expiry, mean", mean(samples), UNIT, most=40)
        yield Figure("Redis memory, live with expiry, peak", max(samples), UNIT)
        yield Figure(f"CPU per event, live at {held // window:,} a second in arrays", cost, "µs")
        yield rig.longest_call("live with expiry")


def expiry_backlog(bench: Bench) -> Iterator[Figure]:
    held = bench.size(300_000)
    with Rig(bench, allowed_lateness="1s") as rig:
        samples = fill(rig, Traffic(4 * held, array=100, span=4 * 3600))
        yield Figure("Redis memory, backlog of four windows, peak", max(samples) / held, UNIT)
        yield Figure("Redis memory, backlog of four windows, after", samples[-1] / held, UNIT)
        yield rig.longest_call("backlog with expiry")
