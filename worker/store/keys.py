"""Redis key names. All keys of a shard share one hash tag, so one script may touch them together."""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

# Scripts get the shard's keys, then each experiment's, in these orders.
SHARD_KEYS = (
    "meta",
    "counters",
    "offsets",
    "refused",
    "joins",
    "definitions",
    "revisions",
    "undeclared",
    "changed",
    "due",
    "writers",
    "flushes",
)
EXPERIMENT_KEYS = ("impressions", "rewards", "cells", "rows", "changes", "hours")


def shard_of(experiment: str, shards: int) -> int:
    return xxh3_64_intdigest(experiment.encode()) % shards


class Keys:
    def __init__(self, namespace: str, shard: int) -> None:
        self.prefix = f"{namespace}:{{{shard}}}:"
        self._of_shard = [self[kind].encode() for kind in SHARD_KEYS]
        self._prefixes = [f"{self[kind]}:".encode() for kind in EXPERIMENT_KEYS]

    def __getitem__(self, kind: str) -> str:
        return self.prefix + kind

    def of_script(self, experiments: Iterable[str]) -> list[bytes]:
        names = map(str.encode, experiments)
        return self._of_shard + [prefix + name for name in names for prefix in self._prefixes]

    def of_experiment(self, experiment: str) -> dict[str, str]:
        return {kind: f"{self.prefix}{kind}:{experiment}" for kind in EXPERIMENT_KEYS}
