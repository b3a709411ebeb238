"""Selections a second on one core, beside a bare ASGI handler and FastAPI.

wrk keeps 64 connections busy for a second, 21 times in turn for each; the figure is the median. The
worker runs as by default, with both roles, and all its processes count. The experiment has 30 arms under
UCB1, each with about 10,000 impressions at a click rate near 3%. "Other candidates" are 20,000 random sets
of 10 of them, sent to the bare handler too. Any failed request fails the run.

selection-wide: the same, 7 times in turn, for three workers. One has that experiment, one has 1,000 such, and
one has an experiment with counts in 100 segments. Requests go round all the experiments or segments.

selection-live: one experiment and 1,000 again, while 5,000 decisions a second arrive, spread over them.
Ingest is another worker, on the other cores, and its CPU is left out.
"""

import json
import random
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks.figures import Figure
from benchmarks.rig import Bench, Rig, one_core, other_cores
from benchmarks.traffic import Traffic, names
from tests.support import Worker, eventually
from worker.sandbox.process import HOST, free_port

RATE = "selections/CPU s"


def history(arms: int) -> dict[str, tuple[int, int]]:
    rng = random.Random(arms)
    return {arm: (rng.randrange(8000, 12_000), rng.randrange(200, 400)) for arm in names("ad", arms)}


def prepare(rig: Rig, worker: Worker, experiments: list[str], arms: int = 30, **definition: object) -> None:
    """Declares the experiments, and gives their arms a history."""
    for name in experiments:
        worker.declare(name, names("ad", arms), **definition)
    for column, topic in enumerate(("impressions", "rewards")):
        events = [
            {"experiment": name, "arm": arm, "event_count": counts[column], "reward": column}
            for name in experiments
            for arm, counts in history(arms).items()
        ]
        rig.send(topic, *(events[first : first + 1000] for first in range(0, len(events), 1000)))
        rig.events += len(events)
    rig.wait()
    worker.experiment(experiments[-1])  # brings the snapshot up to date


def with_candidates(experiment: str, arms: int = 30) -> list[dict]:
    rng, all_arms = random.Random(0), names("ad", arms)
    return [{"experiment": experiment, "arms": rng.sample(all_arms, min(arms, 10))} for _ in range(20_000)]


def load(rig: Rig, url: str, bodies: list, seconds: int, path: str = "/v1/select") -> float:
    """Calls a CPU second."""
    if not shutil.which("wrk"):
        raise SystemExit("This part needs wrk, which is not on PATH: apt install wrk")
    with httpx.Client(base_url=url, trust_env=False) as client:
        answer = eventually(lambda: client.post(path, json=bodies[0]), ignoring=[httpx.ConnectError])
    assert '"arm"' in answer.text, answer.text
    assert '"error"' not in answer.text, answer.text
    file = rig.folder / "bodies"
    file.write_text("\n".join(map(json.dumps, bodies)))
    options = ["-t1", "-c64", f"-d{seconds}s", "--timeout=30s", "-s", Path(__file__).with_name("wrk.lua")]
    before = rig.cpu()
    with other_cores():
        output = subprocess.check_output(["wrk", *options, url + path, "--", file], text=True)
    answered, failed = map(int, output.split()[-2:])
    assert not failed, output
    return answered / (rig.cpu() - before)


def selection(bench: Bench) -> Iterator[Figure]:
    with ExitStack() as stack:
        with one_core():
            rigs = {name: stack.enter_context(Rig(bench)) for name in ("worker", "bare", "fastapi")}
            worker = rigs["worker"].start()
            urls = {"worker": worker.url}
            for name in ("bare", "fastapi"):
                rigs[name].start_peer("web", name, port := free_port())
                urls[name] = f"http://{HOST}:{port}"
        prepare(rigs["worker"], worker, ["home"])
        rigs["fastapi"].redis.hset(
            "home", mapping={arm: f"{n} {won}" for arm, (n, won) in history(30).items()}
        )
        plain, varied = [{"experiment": "home"}], with_candidates("home")

        def trial(name: str, bodies: list):
            return lambda _: load(rigs[name], urls[name], bodies, 1)

        rates = bench.medians(
            21,
            plain=trial("worker", plain),
            bare=trial("bare", plain),
            varied=trial("worker", varied),
            bare_varied=trial("bare", varied),
            arrays=trial("worker", [plain * 100]),
            fastapi=trial("fastapi", plain),
        )
    one, bare = rates["plain"], "a bare ASGI handler"
    yield Figure("selections", one, RATE, bare, rates["bare"], least=0.6)
    yield Figure(
        "selections, other candidates", rates["varied"], RATE, bare, rates["bare_varied"], least=0.55
    )
    yield Figure("selections", one, RATE, "FastAPI and a Redis read", rates["fastapi"], least=7)
    yield Figure("selections in arrays of 100", 100 * rates["arrays"], RATE, "one a request", one, least=10)


def selection_wide(bench: Bench) -> Iterator[Figure]:
    narrow, segmented = "one experiment", "100 segments"
    shapes = {
        narrow: [{"experiment": "slot-0"}],
        "1,000 experiments": [{"experiment": name} for name in names("slot", bench.size(1000))],
        segmented: [{"experiment": "slot-0", "segment": name} for name in names("region", 100)],
    }
    with ExitStack() as stack:
        trials = {}
        for name, bodies in shapes.items():
            with one_core():
                rig = stack.enter_context(Rig(bench))
                worker = rig.start()
            prepare(rig, worker, sorted({body["experiment"] for body in bodies}))
            if name == segmented:
                rig.drain(Traffic(bench.size(200_000), segments=100, style="plain", array=100))
            trials[name] = lambda _, rig=rig, url=worker.url, bodies=bodies: load(rig, url, bodies, 1)
            trials[name](0)  # first requests would fill the second
        rates = bench.medians(7, **trials)
    one = rates.pop(narrow)
    for name, rate in rates.items():
        yield Figure(f"selections, {name}", rate, RATE, narrow, one, least=0.7)


def selection_live(bench: Bench) -> Iterator[Figure]:
    with ExitStack() as stack:
        trials = {}
        for name, count in (("narrow", 1), ("wide", bench.size(1000))):
            with one_core():
                rig = stack.enter_context(Rig(bench))
                worker = rig.start(roles="select")
            experiments = names("slot", count)
            with other_cores():
                rig.serve(roles="ingest")
                prepare(rig, worker, experiments)
                live = Traffic(5000 * 120, experiments=count, array=100, span=120, is_live=True)
                stack.enter_context(rig.in_background(live))
            rig.wait(lambda rig=rig: rig.counted() > rig.events + 10_000)
            bodies = [{"experiment": each} for each in experiments]
            trials[name] = lambda _, rig=rig, url=worker.url, bodies=bodies: load(rig, url, bodies, 2)
            trials[name](0)
        rates = bench.medians(5, **trials)
    name = "selections under live events, 1,000 experiments"
    yield Figure(name, rates["wide"], RATE, "one experiment", rates["narrow"], least=0.7)
