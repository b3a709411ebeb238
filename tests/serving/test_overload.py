"""Clients that send too much, too slowly, or ask for too much at once. Each process is capped at 512 MiB."""

import contextlib
import json
import resource
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import MemoryCap, Site, Worker, eventually

HALF_A_HEAD = b"POST /v1/select HTTP/1.1\r\nHost: localhost\r\n"
ARMS = [f"ad-{number}" for number in range(10_000)]


@pytest.fixture(scope="module")
def small(kafka_address, redis_url):
    """A worker that may open 1,024 files, as many containers and service managers allow."""
    with Site(kafka_address, redis_url) as site:
        worker = Worker(site.env(roles="select"))
        worker.command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *worker.command]
        yield site.enter_context(worker).wait_ready()


@pytest.fixture
def connect(small):
    """Opens a connection and sends bytes, whether or not the worker takes them all."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    with MemoryCap(small) as cap, contextlib.ExitStack() as stack:

        def connect(*parts):
            address = small.http.base_url.host, small.http.base_url.port
            connection = stack.enter_context(socket.create_connection(address, 60))
            with contextlib.suppress(ConnectionError):
                for part in parts:
                    connection.sendall(part)
            return connection

        yield connect
    assert cap.peak < 300e6
    assert "Traceback" not in small.log


def probe(worker):
    """On a new connection, as the kubelet does."""
    return httpx.get(f"{worker.url}/readyz", trust_env=False, verify=False).status_code


def test_endless_headers_are_refused(small, connect):
    connection = connect(HALF_A_HEAD + b"Cookie: ", *[b"x" * (1 << 20)] * 400)
    assert connection.recv(4096).startswith(b"HTTP/1.1 431")
    assert probe(small) == 200


def test_half_sent_requests_do_not_starve_the_probes_or_a_working_client(small, connect):
    healthy = b"GET /healthz HTTP/1.1\r\n\r\n"
    working = connect()
    for _ in range(11):
        working.sendall(healthy)
        assert working.recv(4096).startswith(b"HTTP/1.1 200")
        for _ in range(100):
            connect(HALF_A_HEAD)
        assert probe(small) == 200


def test_half_sent_bodies_hold_bounded_memory(small, connect):
    for _ in range(600):
        connect(HALF_A_HEAD + b"Content-Length: 1048576\r\n\r\n", b" " * 1_000_000)
    assert probe(small) == 200


def test_answers_that_nobody_reads_hold_bounded_memory(small, connect):
    name = "n" * 250
    small.declare(name, [arm.ljust(250, "x") for arm in ARMS[:1000]])
    body = json.dumps([{"experiment": name, "k": 1000, "decision_id": name, "segment": name}] * 10).encode()
    request = b"POST /v1/rank HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    for connection in [connect(request) for _ in range(60)]:  # each answer has 10 MB
        with contextlib.suppress(ConnectionError):
            connection.recv(1)
    assert probe(small) == 200


@pytest.mark.slow
def test_a_request_must_arrive_within_30_seconds_but_a_connection_may_idle(small, connect):
    healthy, began = b"GET /healthz HTTP/1.1\r\n\r\n", time.monotonic()
    idle, silent, dripping = connect(healthy), connect(), connect(HALF_A_HEAD + b"Cookie: ")
    half_sent = [connect(HALF_A_HEAD), connect(HALF_A_HEAD + b"Content-Length: 9\r\n\r\n{")]
    assert idle.recv(4096).startswith(b"HTTP/1.1 200")

    def drip():
        dripping.sendall(b"x")
        return dripping.recv(4096)

    dripping.setblocking(False)
    assert eventually(drip, ignoring=[BlockingIOError]).startswith(b"HTTP/1.1 408")
    assert 30 <= time.monotonic() - began < 60
    assert [connection.recv(4096)[:12] for connection in half_sent] == [b"HTTP/1.1 408"] * 2
    assert silent.recv(4096) == b""
    idle.sendall(healthy)
    assert idle.recv(4096).startswith(b"HTTP/1.1 200")


def longest_wait(worker, call):
    """Selects again and again during the call. Returns its result, and the longest that one selection waited.

    A wait is the CPU time that the HTTP process spent while the answer was seen not to have come. A busy
    machine does not stretch that, whichever of the two processes it keeps waiting.
    """
    processes = psutil.Process(worker.child.pid).children()
    (server,) = [each for each in processes if any(c.status == "LISTEN" for c in each.net_connections())]

    def spent():
        return int(Path(f"/proc/{server.pid}/schedstat").read_text().split()[0]) / 1e9

    body = b'{"experiment": "other", "arms": ["a", "b"]}'
    address, waits = (worker.http.base_url.host, worker.http.base_url.port), [0.0]
    with ThreadPoolExecutor(1) as pool, socket.create_connection(address) as connection:
        running = pool.submit(call)
        while not running.done():
            connection.sendall(HALF_A_HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            now = before = spent()
            while not select.select([connection], [], [], 0.001)[0]:
                waits.append(now - before)
                now = spent()
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
            wait([running], 0.002)
    return running.result(), max(waits)


CALLS = {
    "rankings": ("rank", [{"k": 3}] * 3333),
    "long rankings": ("rank", [{"k": 1000}] * 10),
    "segments": ("select", [{"segment": number} for number in range(1000)]),
    "selections": ("select", [{}] * 10_000),
    "own candidates": ("select", [{"arms": ARMS[:1000]}] * 80),
}


@pytest.mark.parametrize(
    ("policy", "kind"),
    [
        *(("ucb1", kind) for kind in CALLS),
        ("thompson", "long rankings"),
        ("kl-ucb", "selections"),
        pytest.param("thompson", "rankings", marks=pytest.mark.slow),
        pytest.param("thompson", "segments", marks=pytest.mark.slow),
    ],
)
def test_a_heavy_call_is_answered_and_holds_up_no_other(site, policy, kind):
    worker, (path, requests) = site.serve(roles="select"), CALLS[kind]
    worker.declare("wide", ARMS, policy=policy)
    body = json.dumps([{"experiment": "wide", **request} for request in requests])
    url = f"{worker.url}/v1/{path}"
    with MemoryCap(worker) as cap:
        response, waited = longest_wait(
            worker, lambda: httpx.post(url, content=body, timeout=120, trust_env=False, verify=False)
        )
    rankings = [answer if path == "rank" else [answer] for answer in response.json()]
    sizes = [request.get("k", 1) for request in requests]
    assert [len({answer["arm"] for answer in ranking}) for ranking in rankings] == sizes
    assert waited < 0.05
    assert cap.peak < 300e6
    eventually(
        lambda: sum(of["selections"] for of in worker.experiment("wide")["stats"].values()), sum(sizes)
    )
