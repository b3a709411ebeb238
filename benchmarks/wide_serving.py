"""Serving, feature by feature and size by size.

features: one second of wrk for each row, as in `selection`, beside the usual request (UCB1, 30 arms) and
without pinning. Requests on the topic come as a backlog, and end when the decisions topic has every answer.

large: a worker with one small experiment, then with 10,000 arms in another, then with 1,000 experiments as
well. CPU is the share of one core over 5 seconds, idle or with 100 events a second for the small experiment:
neither should grow with what is stored. A page's time is the median of three, by the client's clock.
Selections during scrapes are timed as in `backlog`, while one client scrapes without a pause for 2 seconds.
"""

import json
import time
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.figures import Figure
from benchmarks.latency import p99_during
from benchmarks.rig import Bench, Rig
from benchmarks.selection import RATE, load, prepare, with_candidates
from benchmarks.traffic import Traffic, names
from worker.bandit.policies import POLICIES

DEFINITIONS: dict[str, dict] = {
    **{policy: {"policy": policy} for policy in POLICIES},
    "shares": {"min_share": 0.01, "max_share": 0.2},
    "holdout": {"holdout": 0.05},
    "half-life": {"half_life": "1h"},
    **{f"{arms:,} arms": {"arms": arms} for arms in (2, 1000, 10_000)},
    "thompson, 10,000 arms": {"policy": "thompson", "arms": 10_000},
}


def _through_topic(rig: Rig, records: int, array: int) -> float:
    def answered() -> int:
        return sum(rig.ends("decisions").values())

    request = {"experiment": "ucb1"}
    value, wanted = json.dumps([request] * array if array > 1 else request), answered() + records
    with rig.held_back() as writer:
        for _ in range(records):
            writer.produce(rig.topic("requests"), value)
        before = rig.cpu()
    rig.wait(lambda: answered() >= wanted)
    return records * array / (rig.cpu() - before)


def features(bench: Bench) -> Iterator[Figure]:
    with Rig(bench) as rig:
        worker, rates = rig.start(), {}

        def measure(name: str, bodies: list, path: str = "/v1/select") -> None:
            if len({(body["experiment"], body.get("segment")) for body in bodies}) > 1:
                load(rig, worker.url, bodies, 1, path)  # first requests would fill the second
            rates[name] = load(rig, worker.url, bodies, 1, path)

        for name, definition in DEFINITIONS.items():
            prepare(rig, worker, [name], **definition)
            measure(name, [{"experiment": name}])
            measure(f"{name}, other candidates", with_candidates(name, definition.get("arms", 30)))
        measure(
            "holdout by user", [{"experiment": "holdout", "user": user} for user in names("user", 20_000)]
        )
        for policy in ("ucb1", "thompson"):
            measure(f"{policy}, calls that rank 3", [{"experiment": policy, "k": 3}], "/v1/rank")
            segments = names("region", 100)
            measure(f"{policy}, 100 segments", [{"experiment": policy, "segment": each} for each in segments])
        _through_topic(rig, 100, 1)  # the group is joined
        rates["requests topic"] = _through_topic(rig, bench.size(30_000), 1)
        rates["requests topic, arrays of 100"] = _through_topic(rig, bench.size(3000), 100)
        refused = worker.metrics().total("bandit_requests_refused_total")
        assert not refused, f"{refused} requests were refused"
        prepare(rig, worker, experiments := names("slot", bench.size(1000)))
        for count in (len(experiments) // 10, len(experiments)):
            measure(f"{count:,} experiments", [{"experiment": name} for name in experiments[:count]])
        for name, rate in rates.items():
            yield Figure(f"selections, {name}", rate, RATE, "usual", rates["ucb1"])
        yield rig.longest_call("serving")


def _seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def _core_share(rig: Rig, job: Callable[[], object]) -> float:
    before = rig.cpu()
    seconds = _seconds(job)
    return 100 * (rig.cpu() - before) / seconds


def large(bench: Bench) -> Iterator[Figure]:
    with Rig(bench) as rig, rig.writer() as writer:
        worker, seconds = rig.start(), bench.size(5)

        def scrape() -> None:
            until = time.monotonic() + 2
            while time.monotonic() < until:
                worker.call("GET", "/metrics")

        stages = [
            ("30 arms", ["slot-0"], 30),
            ("10,000 arms", ["wide"], 10_000),
            ("1,000 experiments more", names("other", 1000), 30),
        ]
        for seed, (stage, experiments, arms) in enumerate(stages):
            prepare(rig, worker, experiments, arms)
            for path in (
                "/metrics",
                "/",
                "/v1/status",
                "/v1/experiments",
                f"/v1/experiments/{experiments[0]}",
            ):
                took = median(_seconds(lambda path=path: worker.call("GET", path)) for _ in range(3))
                yield Figure(f"GET {path}, {stage}", 1000 * took, "ms")
            yield Figure(f"selection p99 during scrapes, {stage}", p99_during(worker, scrape), "ms")
            trickle = Traffic(100 * seconds, seed, span=seconds, is_live=True)
            busy = _core_share(rig, lambda trickle=trickle: rig.write(trickle, writer))
            yield Figure(f"CPU at 100 events a second, {stage}", busy, "% of a core")
            rig.wait()
            yield Figure(
                f"CPU when idle, {stage}", _core_share(rig, lambda: time.sleep(seconds)), "% of a core"
            )
        yield rig.longest_call("a large store")
