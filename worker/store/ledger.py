"""Which events a shard has refused and not counted since. This is what makes a retry count once.

A retry counts an event only if its bit is set, and clears the bit in the same transaction. A rebuild
sets the bits of just those events that it refuses again.
"""

import base64
import zlib
from collections import defaultdict

from worker.schema.batch import Partition, is_same_topic, split_place
from worker.store.session import Command, Session, hdel, hset_all
from worker.store.shard import Shard

_OFFSETS, _INDEXES = 1024, 128  # one field's bitmap covers this many records, and events of each

Place = tuple[Partition, int]


def _locate(partition: Partition, place: int) -> tuple[str, int]:
    offset, index = split_place(place)
    field = f"{partition.key} {partition.topic_id} {offset // _OFFSETS} {index // _INDEXES}"
    return field, index % _INDEXES * _OFFSETS + offset % _OFFSETS


class Ledger:
    """The part of the ledger that covers some places, as it stood when read."""

    def __init__(self, session: Session, places: list[Place]) -> None:
        self._key, fields = session.keys["refused"], list({_locate(*place)[0] for place in places})
        self._bits: dict[str, bytearray] = defaultdict(lambda: bytearray(_OFFSETS * _INDEXES // 8))
        for field, text in zip(fields, session.hmget(self._key, fields), strict=True):
            if text:
                stored = zlib.decompress(base64.b64decode(text))
                self._bits[field][: len(stored)] = stored

    def __getitem__(self, place: Place) -> bool:
        field, bit = _locate(*place)
        return bool(self._bits[field][bit // 8] >> bit % 8 & 1)

    def __setitem__(self, place: Place, refused: bool) -> None:
        field, bit = _locate(*place)
        bits = self._bits[field]
        bits[bit // 8] = bits[bit // 8] & ~(1 << bit % 8) | refused << bit % 8

    def writes(self) -> list[Command]:
        stripped = {field: bits.rstrip(b"\0") for field, bits in self._bits.items()}
        packed = {field: base64.b64encode(zlib.compress(bits)) for field, bits in stripped.items() if bits}
        return hset_all(self._key, packed) + hdel(self._key, list(stripped.keys() - packed.keys()))


def forget_before(shard: Shard, beginnings: dict[Partition, int]) -> None:
    """Drops what is said of records that Kafka no longer holds."""
    known = {partition.key: (partition.topic_id, offset) for partition, offset in beginnings.items()}

    def is_gone(field: bytes) -> bool:
        key, topic_id, block, _ = field.decode().split()
        current, beginning = known.get(key, (topic_id, 0))
        return not is_same_topic(topic_id, current) or (int(block) + 1) * _OFFSETS <= beginning

    with shard.session() as session:
        for page in session.scan(shard.keys["refused"]):
            session.pipeline(*hdel(shard.keys["refused"], list(filter(is_gone, page))))
