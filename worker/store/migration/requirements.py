"""What an upgrade needs of Redis: rights, and room for both formats side by side."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import redis

from worker.store import rights
from worker.store.connection import memory, reaching
from worker.store.counts import BLOCK, CELLS_A_BLOCK
from worker.store.migration import format1
from worker.store.shard import Shard

# Until the old keys are gone, the worker needs these as well as its usual commands.
COMMANDS: rights.Commands = {"ZSCAN": (None, "0"), "ZADD": (None, "0", "0")}
# Bytes of format 2, on the safe side, for a block with its names, a decision, a bucket and a record.
_A_BLOCK, _A_DECISION, _A_BUCKET, _A_RECORD = BLOCK.itemsize + 4000, 50, 100, 2000
_FULLEST = 0.9


def unmet(client: Any, shards: list[Shard]) -> Iterator[str]:
    """What to mend before these shards can be converted. It changes nothing."""
    settings = shards[0].settings
    if missing := rights.missing_commands(client, settings, rights.COMMANDS | COMMANDS):
        yield (
            f"to upgrade the store, the Redis user needs these commands on ~{settings.namespace}:* : "
            + ", ".join(missing)
        )
        return
    needed = Counter[int]()
    with reaching(settings):
        for shard in shards:
            needed[_primary_of(client, shard)] += _bytes_needed(shard)
        nodes = memory(client)
    for primary, more in needed.items():
        used, limit, _ = nodes[primary]
        if more and used and limit and (wanted := int((used + more) / _FULLEST)) > limit:
            yield (
                f"Redis uses {used:,} of {limit:,} bytes, and upgrading the store takes up to {more:,} more "
                f"until the old keys are gone: raise maxmemory to {wanted:,}"
            )


def _primary_of(client: Any, shard: Shard) -> int:
    """Its place in what `memory` returns."""
    if not isinstance(client, redis.RedisCluster):
        return 0
    primaries: list[Any] = client.get_primaries()  # type: ignore[no-untyped-call]
    return primaries.index(client.get_node_from_key(shard.keys.marker))  # type: ignore[no-untyped-call]


def _bytes_needed(shard: Shard) -> int:
    with shard.session() as session:
        marker = format1.read_marker(session)
        # If it was begun there was room, and some of that is taken by now.
        if marker.get("format") != format1.FORMAT or format1.is_held(marker):
            return 0
        names = format1.experiments(session)
        hashes = [format1.key(shard.keys, kind, name) for name in names for kind in ("rows", "hours")]
        records = session.call("HLEN", format1.key(shard.keys, "definitions"))
        pieces = (hashes[at : at + 1000] for at in range(0, len(hashes), 1000))
        buckets = sum(sum(session.pipeline(*(("HLEN", key) for key in piece))) for piece in pieces)
    blocks = len(names) + int(marker.get("cells", 0)) // CELLS_A_BLOCK
    decisions = int(marker.get("entries", 0))
    return int(blocks * _A_BLOCK + decisions * _A_DECISION + buckets * _A_BUCKET + records * _A_RECORD)
