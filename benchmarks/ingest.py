"""Joined events a second on one core, beside the peers. `steady` has the method.

ingest: beside the batched loop, on three shapes of traffic, and each wide shape beside one experiment.
streams, quix: beside Kafka Streams, after 500,000 decisions have warmed up its compiler, and Quix Streams.
reading: beside kafka-python merely reading, and with events in arrays.
"""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.peer_rigs import LoopRig, QuixRig, ReaderRig, StreamsRig
from benchmarks.rig import Bench, Rig
from benchmarks.steady import RATE, Comparison

_NARROW = "one experiment"
_SHAPES = {_NARROW: {}, "100 segments": {"segments": 100}, "1,000 experiments": {"experiments": 1000}}


def ingest(bench: Bench) -> Iterator[Figure]:
    workers, loops = {}, {}
    with Comparison(bench, window=30) as comparison:
        for name, shape in _SHAPES.items():
            workers[name], loops[name] = comparison.add(Rig, shape), comparison.add(LoopRig, shape)
        workers["10,000 arms"] = comparison.add(Rig, {"arms": 10_000})
        comparison.measure()
    peer, narrow = "the batched loop", workers[_NARROW]
    for name, loop in loops.items():
        yield Figure(f"joined events, {name}", workers[name].rate, RATE, peer, loop.rate, least=1.3)
    for name, wide in workers.items():
        if wide is not narrow:
            yield Figure(f"CPU per event, {name}", wide.cost, "µs", _NARROW, narrow.cost, most=1.5)
    for name, loop in loops.items():
        own = workers[name].redis_cost
        yield Figure(f"Redis's CPU per event, {name}", own, "µs", peer, loop.redis_cost, most=0.4)
    yield comparison.expiry()


def _beside(bench: Bench, name: str, kind: type[Rig], least: float, warm_up: int) -> Iterator[Figure]:
    with Comparison(bench, window=15) as comparison:
        worker, peer = comparison.add(Rig), comparison.add(kind)
        comparison.measure(warm_up)
    yield Figure(f"joined events, {_NARROW}", worker.rate, RATE, name, peer.rate, least=least)
    yield comparison.expiry()


def streams(bench: Bench) -> Iterator[Figure]:
    return _beside(bench, "Kafka Streams", StreamsRig, least=2, warm_up=5)


def quix(bench: Bench) -> Iterator[Figure]:
    return _beside(bench, "Quix Streams", QuixRig, least=3, warm_up=3)


def reading(bench: Bench) -> Iterator[Figure]:
    with Comparison(bench, window=12) as comparison:
        single, arrays = comparison.add(Rig), comparison.add(Rig, {"array": 100})
        reader = comparison.add(ReaderRig)
        comparison.measure()
    yield Figure("CPU per event", single.cost, "µs", "kafka-python merely reading", reader.cost, most=2)
    yield Figure("events in arrays of 100", arrays.rate, RATE, "one event a record", single.rate)
    yield comparison.expiry()
