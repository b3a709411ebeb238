"""Joined events a second on one core, beside the peers. `steady` has the method.

ingest: beside the batched loop, on three shapes of traffic, and each wide shape beside one experiment.
streams, quix: beside Kafka Streams, after 500,000 decisions have warmed up its compiler, and Quix Streams.
reading: beside kafka-python merely reading, and with events in arrays.
"""

from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.figures import Figure
from benchmarks.peer_rigs import LoopRig, QuixRig, ReaderRig, StreamsRig
from benchmarks.rig import Bench, Rig, one_core
from benchmarks.steady import RATE, Side, expiry_kept_up, measure, short_window

_NARROW = "one experiment"
_SHAPES = {_NARROW: {}, "100 segments": {"segments": 100}, "1,000 experiments": {"experiments": 1000}}
_WORKER_SHAPES = _SHAPES | {"10,000 arms": {"arms": 10_000}}


class _Sides(ExitStack):
    """Starts programs on the one core, all with the same window."""

    def __init__(self, bench: Bench, window: int) -> None:
        super().__init__()
        self._bench, self._options = bench, short_window(bench, window)

    def add(self, kind: type[Rig], **shape: object) -> Side:
        with one_core():
            rig = self.enter_context(kind(self._bench, **self._options))
            rig.start_ingest()
        return Side(rig, shape)


def ingest(bench: Bench) -> Iterator[Figure]:
    with _Sides(bench, window=30) as sides:
        workers = {name: sides.add(Rig, **shape) for name, shape in _WORKER_SHAPES.items()}
        loops = {name: sides.add(LoopRig, **shape) for name, shape in _SHAPES.items()}
        in_turn = [each[name] for name in workers for each in (workers, loops) if name in each]
        measure(bench, in_turn)
    peer, narrow = "the batched loop", workers[_NARROW]
    for name, loop in loops.items():
        yield Figure(f"joined events, {name}", workers[name].rate, RATE, peer, loop.rate, least=1.3)
    for name, wide in workers.items():
        if wide is not narrow:
            yield Figure(f"CPU per event, {name}", wide.cost, "µs", _NARROW, narrow.cost, most=1.5)
    for name, loop in loops.items():
        own = workers[name].redis_cost
        yield Figure(f"Redis's CPU per event, {name}", own, "µs", peer, loop.redis_cost, most=0.4)
    yield from expiry_kept_up(in_turn)


def _beside(bench: Bench, name: str, kind: type[Rig], least: float, warm_up: int) -> Iterator[Figure]:
    with _Sides(bench, window=15) as sides:
        worker, peer = both = [sides.add(Rig), sides.add(kind)]
        measure(bench, both, warm_up)
    yield Figure(f"joined events, {_NARROW}", worker.rate, RATE, name, peer.rate, least=least)
    yield from expiry_kept_up(both)


def streams(bench: Bench) -> Iterator[Figure]:
    return _beside(bench, "Kafka Streams", StreamsRig, least=2, warm_up=5)


def quix(bench: Bench) -> Iterator[Figure]:
    return _beside(bench, "Quix Streams", QuixRig, least=3, warm_up=3)


def reading(bench: Bench) -> Iterator[Figure]:
    with _Sides(bench, window=10) as sides:
        single, arrays, reader = in_turn = [sides.add(Rig), sides.add(Rig, array=100), sides.add(ReaderRig)]
        measure(bench, in_turn)
    yield Figure("CPU per event", single.cost, "µs", "kafka-python merely reading", reader.cost, most=2)
    yield Figure("events in arrays of 100", arrays.rate, RATE, "one event a record", single.rate)
    yield from expiry_kept_up(in_turn)
