"""99th percentiles of a default worker.

backlog: one connection asks for 250 selections a second, first of an idle worker and then for as long as
it drains 300,000 decisions of the same experiment. A request that an earlier one has delayed is timed from
when it was due. The figure is the median of five such pairs. Selection and ingest share one core, away from
the servers; then all is left to the scheduler, and a request may wait behind a script of Redis's.

freshness: 200 times, after a random pause, a reward puts the other of two arms far ahead. The time runs from
Kafka's acknowledgement to the first selection of that arm, asked for every 2 ms.

freshness-wide: the same, while 2,500 decisions a second come for 1,000 other experiments, and as many for 100
segments of one of those.
"""

import json
import random
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np

from benchmarks.figures import Figure
from benchmarks.rig import CORES, Bench, Rig, pinned
from benchmarks.selection import prepare
from benchmarks.traffic import Traffic
from tests.support import Worker


def _request(body: dict) -> bytes:
    text = json.dumps(body).encode()
    return b"POST /v1/select HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(text), text)


def _select(connection: socket.socket, request: bytes) -> bytes:
    """On a bare socket: an HTTP client would take longer than the worker does."""
    connection.sendall(request)
    answer = b""
    while not answer.endswith(b"}"):
        answer += (more := connection.recv(4096))
        assert more, "the worker has closed the connection"
    assert answer.startswith(b"HTTP/1.1 200"), answer
    return answer


def _connect(worker: Worker) -> socket.socket:
    return socket.create_connection((worker.http.base_url.host, worker.http.base_url.port))


def time_one_selection(worker: Worker, body: dict) -> float:
    """In seconds."""
    with _connect(worker) as connection:
        began = time.perf_counter()
        _select(connection, _request(body))
        return time.perf_counter() - began


def selection_times(worker: Worker, job: Callable[[], object], bodies: list[dict]) -> list[float]:
    """In seconds, of these requests in turn, for as long as the job runs."""
    requests = cycle([_request(body) for body in bodies])
    with _connect(worker) as connection, ThreadPoolExecutor() as pool:
        running, due, times = pool.submit(job), time.perf_counter(), []
        while not running.done():
            began = due = due + 1 / 250
            if (early := due - time.perf_counter()) > 0:
                time.sleep(early)
                began = due = time.perf_counter()
            _select(connection, next(requests))
            times.append(time.perf_counter() - began)
        running.result()
    return times


def p99(seconds: list[float]) -> float:
    """In milliseconds."""
    return 1000 * float(np.percentile(seconds, 99))


def p99_during(worker: Worker, job: Callable[[], object]) -> float:
    """Of selections from the experiment `slot-0`."""
    return p99(selection_times(worker, job, [{"experiment": "slot-0"}]))


def _backlog(bench: Bench, name: str, cores: list[int], most: float | None) -> Figure:
    """The worker and its client run on `cores`, and the servers on the others, if there are any."""
    with pinned(sorted({*CORES} - {*cores})), Rig(bench) as rig, pinned(cores):
        prepare(rig, worker := rig.start(), ["slot-0"])

        def draining(turn: int) -> float:
            with rig.held_back() as writer:
                rig.write(Traffic(bench.size(300_000), turn), writer)
            return p99_during(worker, rig.wait)

        found = bench.medians(5, idle=lambda _: p99_during(worker, lambda: time.sleep(3)), draining=draining)
    return Figure(
        f"selection p99 in a backlog, {name}", found["draining"], "ms", "idle", found["idle"], most=most
    )


def backlog(bench: Bench) -> Iterator[Figure]:
    yield _backlog(bench, "the worker on one core", CORES[-1:], 2)
    yield _backlog(bench, "the worker on Redis's cores", CORES, None)


def _freshness(bench: Bench, rig: Rig, worker: Worker, label: str) -> Iterator[Figure]:
    rng, times, request = random.Random(0), [], _request({"experiment": "fresh"})
    worker.declare("fresh", arms := ["a", "b"])
    events = [{"experiment": "fresh", "arm": arm} for arm in arms]
    rig.send("impressions", [event | {"event_count": 10**9} for event in events])
    rig.wait(lambda: worker.counts("fresh") == dict.fromkeys(arms, (10**9, 0)))
    with _connect(worker) as connection:
        for turn in range(bench.size(200) + 1):
            time.sleep(rng.uniform(0, 0.1))
            rig.send("rewards", events[turn % 2] | {"reward": 1, "event_count": 10**6 * (2 if turn else 1)})
            acknowledged, wanted = time.perf_counter(), f'"arm":"{arms[turn % 2]}"'.encode()
            while wanted not in _select(connection, request):
                assert time.perf_counter() < acknowledged + 30, "no selection knows of the reward"
                time.sleep(0.002)
            times.append(time.perf_counter() - acknowledged)
    del times[0]  # the first only breaks the tie
    yield Figure(f"reward to selection{label}, p99", p99(times), "ms", most=250)
    yield Figure(f"reward to selection{label}, median", 1000 * float(np.median(times)), "ms")


def freshness(bench: Bench) -> Iterator[Figure]:
    with Rig(bench) as rig:
        yield from _freshness(bench, rig, rig.start(), "")


def freshness_wide(bench: Bench) -> Iterator[Figure]:
    rate, seconds = bench.size(2500), 600  # the traffic outlasts even a slow run

    def live(seed: int, **shape: int) -> Traffic:
        return Traffic(rate * seconds, seed, span=seconds, is_live=True, **shape)

    with Rig(bench) as rig:
        worker = rig.start()
        with rig.in_background(live(0, experiments=1000)), rig.in_background(live(1, segments=100)):
            rig.wait(lambda: rig.counted() > 10 * rate)
            yield from _freshness(bench, rig, worker, " in wide traffic")
        yield rig.longest_call("wide live traffic")
