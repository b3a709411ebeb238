"""The layout of format 1, as far as the migration needs it.

A shard's keys are `NAMESPACE:{SHARD}:KIND`, and an experiment's `NAMESPACE:{SHARD}:KIND:NAME`. Its `meta` is
the key that format 2 calls the *marker*.
"""

import time
from typing import Any

import msgspec

from worker.schema.batch import Position, cutoffs_at, parse_positions
from worker.schema.definitions import Definition, Record
from worker.store.keys import Keys
from worker.store.session import Command, Session, compare_and_write, hset_all, new_token, text_hash

FORMAT = "1"
Marker = dict[str, str]
# The experiments are found through `changed`, so it comes last. `carried` is the bridge's own.
SHARD_KINDS = (
    *("counters", "offsets", "refused", "joins", "definitions", "revisions", "undeclared"),
    *("due", "writers", "flushes", "carried", "changed"),
)
EXPERIMENT_KINDS = ("cells", "rows", "changes", "hours")  # and the two documented hashes
# With these in its `meta`, format 1 takes no more counts or selections. It is still read, and still takes
# pauses, definitions, cuts and purges.
HOLD = {"hold": str(2**40), "holder": "upgrade"}
_DEFINITION_FIELDS = ("arms", "policy", "reward_range", "holdout", "min_share", "max_share", "half_life")


class OldRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A value of the `definitions` hash. It has one revision for all that it says."""

    revision: int = 0
    definition: dict[str, Any] | None = None
    paused: frozenset[str] = frozenset()
    cuts: tuple[tuple[int, int], ...] = ()
    purge: int = 0
    purged_before: dict[str, str] = {}  # each partition's position

    @classmethod
    def parse(cls, stored: bytes | None) -> "OldRecord":
        return msgspec.json.decode(stored or b"{}", type=cls)

    @classmethod
    def of(cls, record: Record, revision: int) -> "OldRecord":
        """As much of a record as release 0.1.0 understands."""
        given = record.definition
        definition = {field: getattr(given, field) for field in _DEFINITION_FIELDS} if given else None
        positions = {
            f"{topic}:{number}": str(Position(cutoff.topic_id, place))
            for topic, cutoff in record.purged_before.items()
            for number, place in cutoff.places.items()
        }
        return cls(revision, definition, record.paused, record.cuts, record.purge, positions)

    def converted(self) -> Record:
        definition = msgspec.convert(self.definition, Definition) if self.definition else None
        cutoffs = cutoffs_at(parse_positions(self.purged_before))
        return Record(definition, self.paused, self.cuts, self.purge, cutoffs)


def key(keys: Keys, *parts: str) -> str:
    return keys.prefix + ":".join(parts)


def by_arm(keys: Keys, experiment: str) -> tuple[str, str]:
    """The two documented hashes. Format 1 escaped nothing in their names."""
    return key(keys, "impressions", experiment), key(keys, "rewards", experiment)


def read_marker(session: Session) -> Marker:
    return text_hash(session.call("HGETALL", session.keys.marker))


def has_keys(marker: Marker) -> bool:
    """Whether the shard may have keys of format 1. It is `retiring` while they are being deleted."""
    return marker.get("format") == FORMAT or "retiring" in marker


def is_held(marker: Marker) -> bool:
    return HOLD.items() <= marker.items()


def needs_conversion(session: Session) -> bool:
    """Whether the shard's counts are in format 1.

    Format 2's `meta` gets its id last. If the hold is gone, release 0.1.0 has imported a store since.
    """
    marker = read_marker(session)
    return marker.get("format") == FORMAT and not (
        is_held(marker) and session.call("HGET", session.keys["meta"], "id")
    )


def experiments(session: Session) -> list[str]:
    """Those that have had counts or selections."""
    cursor, names = None, set[bytes]()
    while cursor != b"0":
        cursor, page = session.call("ZSCAN", key(session.keys, "changed"), cursor or 0, "COUNT", 1000)
        names.update(page[::2])
    return sorted(name.decode() for name in names)


def announcement(marker: Marker) -> Marker:
    """The fields that make old replicas read the shard's `meta` and its records again."""
    version = max(int(marker.get("version", 0)) + 1, time.time_ns() // 1000)
    return {"version": str(version), "config": new_token()}


def origin(marker: Marker) -> str:
    """The store's id, and a token that is new each time that the shard is made."""
    return f"{marker['id']} {marker['born']}"


def is_rebuilt(marker: Marker, since: str) -> bool:
    """Whether old replicas have put the store of that origin back into an emptied Redis."""
    return since.startswith(f"{marker['id']} ") and since != origin(marker)


def empty_shard(keys: Keys, since: str, shards: str) -> list[Command]:
    """The writes that put back the store of that origin as a held shard with nothing in it."""
    identity = {"format": FORMAT, "id": since.split()[0], "shards": shards, "born": new_token()}
    return hset_all(keys.marker, identity | announcement({}) | HOLD)


def write_if_unchanged(session: Session, marker: Marker, writes: list[Command]) -> bool:
    """Every write to format 1 gives the marker a new version. It works on a full Redis too."""
    unchanged = [(session.keys.marker, field, marker[field]) for field in ("format", "version")]
    return bool(session.call(*compare_and_write(unchanged, writes, even_if_full=True)))
