"""Joined events a second on one core, beside three peers.

Each program is started and given some traffic, so that start-up and joining the group are over. Then, five
times in turn, each drains the same backlog of 100,000 decisions (see `traffic`) from 4 partitions a topic;
the figure is the median. The counts of every program that counts must equal the traffic's. A peer has
finished when it has committed its offsets. `ingest` leaves out Quix Streams, which takes longest.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.rig import Bench, Rig, one_core, other_cores
from benchmarks.traffic import Traffic

_QUIX = ["quixstreams==3.28.1", "confluent-kafka==2.12.2", "rocksdict==0.3.29", "redis==8.2.1"]
RATE = "events/CPU s"


class PeerRig(Rig):
    def has_read_all(self) -> bool:
        ends = self.ends("impressions", "rewards")
        # The last offset is the transaction's marker.
        return all(max(place.offset, 0) >= ends[place] - 1 for place in self.onlooker.committed([*ends]))


def _quix_python() -> Path:
    """Quix Streams needs an older confluent-kafka than the project, so it has its own environment."""
    venv = Path(".venv-quix")
    if not (venv / "bin/pip").exists():
        print(f"Installing Quix Streams into {venv}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-q", "--disable-pip-version-check", *_QUIX], check=True)
    return venv / "bin/python"


def _rates(bench: Bench, arrays: dict[str, int], peers: dict[str, object]) -> dict[str, float]:
    """Of a worker for each size of array, and of each peer under its Python."""
    with ExitStack() as stack:
        rigs = {}
        with one_core():
            for name in arrays:
                rigs[name] = stack.enter_context(Rig(bench))
                rigs[name].start(roles="ingest")
            for name, python in peers.items():
                rigs[name] = stack.enter_context(PeerRig(bench))
                rigs[name].start_peer(name, python=python)
        stack.enter_context(other_cores())

        def drain(name: str, decisions: int, seed: int) -> float:
            return rigs[name].drain(Traffic(decisions, seed, array=arrays.get(name, 1)))

        for name in rigs:
            drain(name, 5000, 99)
        size = bench.size(100_000)
        rates = bench.medians(5, **{name: lambda turn, name=name: drain(name, size, turn) for name in rigs})
        for name in rigs.keys() - {"reader"}:
            rigs[name].check_counts()
        shares = (f"{name} {rig.cpu(slice(1)) / rig.events * 1e6:.1f}" for name, rig in rigs.items())
        print(f"Redis's own CPU, in µs an event: {', '.join(shares)}")
        return rates


def ingest(bench: Bench) -> Iterator[Figure]:
    rates = _rates(bench, {"single": 1, "arrays": 100}, dict.fromkeys(["lua_loop", "reader"], sys.executable))
    single = rates["single"]
    yield Figure("joined events", single, RATE, "confluent-kafka and Lua", rates["lua_loop"], least=1.5)
    reading = 1e6 / rates["reader"]
    yield Figure("CPU per event", 1e6 / single, "µs", "kafka-python merely reading", reading, most=2)
    yield Figure("events in arrays of 100", rates["arrays"], RATE, "one event a record", single)


def quix(bench: Bench) -> Iterator[Figure]:
    rates = _rates(bench, {"single": 1}, {"quix": _quix_python()})
    yield Figure("joined events", rates["single"], RATE, "Quix Streams", rates["quix"], least=3)
