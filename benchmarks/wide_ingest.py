"""Ingest of other shapes of traffic, each beside the usual: 30 arms, one experiment, 4 partitions a topic.

A new worker for each shape takes 20,000 decisions to start, join its group and meet most arms; the rate is
that of the next 100,000. Counts are checked. The longest Redis call is given for the worst shape,
and for any other over the limit.
"""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.rig import Bench, Rig
from benchmarks.steady import RATE
from benchmarks.traffic import MAPPING, Traffic

SHAPES: dict[str, dict] = {
    "usual": {},
    "plain events": {"style": "plain"},
    "mapped events": {"style": "mapped"},
    "every decision rewarded": {"rewarded": 1},
    "100 segments": {"segments": 100},
    "2 arms": {"arms": 2},
    "1,000 arms": {"arms": 1000},
    "10,000 arms": {"arms": 10_000},
    "100 experiments": {"experiments": 100},
    "1,000 experiments": {"experiments": 1000},
    "1,000 experiments, 16 shards": {"experiments": 1000, "shards": 16},
    "1 partition": {"partitions": 1},
    "64 partitions": {"partitions": 64},
}


def _measure(bench: Bench, name: str, partitions: int = 4, shards: int = 1, **shape) -> tuple[float, Figure]:
    with Rig(bench, partitions, shards=shards) as rig:
        mapping = rig.folder / "mapping.toml"
        mapping.write_text(MAPPING if shape.get("style") == "mapped" else "")
        rig.start(roles="ingest", mapping=mapping)
        rig.drain(Traffic(bench.size(20_000), 1, **shape))
        rate = rig.drain(Traffic(bench.size(100_000), **shape))
        rig.check_counts()
        return rate, rig.longest_call(name)


def shapes(bench: Bench) -> Iterator[Figure]:
    found = {name: _measure(bench, name, **shape) for name, shape in SHAPES.items()}
    for name, (rate, _) in found.items():
        yield Figure(f"events, {name}", rate, RATE, "usual", found["usual"][0])
    calls = sorted((call for _, call in found.values()), key=lambda call: -call.value)
    yield from calls[:1] + [call for call in calls[1:] if call.missed]
