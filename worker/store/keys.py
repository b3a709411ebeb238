"""Redis key names. All keys of a shard share one hash tag, so one transaction may change them together."""

import re
from functools import cache
from itertools import count

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from xxhash import xxh3_64_intdigest

FORMAT = 2
# Braces would move a key's slot on a Redis that hashes the last pair. A percent sign is escaped only where
# it could be taken for an escape, so that other names keep their keys.
_TO_ESCAPE = re.compile(r"[{}]|%(?=7B|7D|25)")
_SLOT_TOLERANCE = 4


def shard_of(experiment: str, shards: int) -> int:
    return xxh3_64_intdigest(experiment.encode()) % shards


@cache
def spread_tag(shard: int, shards: int) -> str:
    """A hash tag that puts the shards at even distances over a Cluster's slots. The first is always `0`."""
    wanted = key_slot(b"0") + shard * REDIS_CLUSTER_HASH_SLOTS // shards
    tags = (f"{shard}.{attempt}" if attempt else str(shard) for attempt in count())
    return next(
        t for t in tags if (key_slot(t.encode()) - wanted) % REDIS_CLUSTER_HASH_SLOTS < _SLOT_TOLERANCE
    )


class Keys:
    def __init__(self, namespace: str, tag: str) -> None:
        self.prefix = f"{namespace}:{{{tag}}}:"
        # Every release looks for the store's format here, in the first shard.
        self.marker = f"{self.prefix}meta"

    def __getitem__(self, kind: str) -> str:
        """One of the worker's own keys. They name their format, so two formats can stand side by side."""
        return f"{self.prefix}v{FORMAT}:{kind}"

    def by_arm(self, experiment: str) -> tuple[str, str]:
        """The two documented hashes: impressions, and reward sums."""
        name = _TO_ESCAPE.sub(lambda found: f"%{ord(found[0]):02X}", experiment)
        return f"{self.prefix}impressions:{name}", f"{self.prefix}rewards:{name}"
