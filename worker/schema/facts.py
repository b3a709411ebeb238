"""What operators have said, as separate facts: a definition, one pause, one cut, one setting.

Each fact has a revision of its own, and the later revision wins. So two copies can be merged in any order,
and a change to one fact never undoes a change to another.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from worker.schema.definitions import Record
from worker.schema.store_settings import Revised, Stored

STORE = ""  # stands in place of an experiment for the store's settings


class Subject(NamedTuple):
    """What a fact is about, within its experiment: a field of the record, and which item of that field."""

    kind: str
    item: str = ""


class Fact(NamedTuple):
    revision: int  # Unix milliseconds, or near them, so that they still grow after Redis has lost the newest
    value: bytes  # JSON; empty for what was taken back, such as a pause after a resume

    def __bytes__(self) -> bytes:
        return b"%d %s" % self

    @classmethod
    def parse(cls, stored: bytes) -> "Fact":
        revision, _, value = stored.partition(b" ")
        return cls(int(revision), value)


Facts = dict[Subject, Fact]  # of one experiment
PURGE = Subject("purge")
_decode_key = msgspec.json.Decoder(tuple[str, str, str]).decode
_encode = msgspec.json.Encoder(order="deterministic").encode


def key_of(experiment: str, subject: Subject) -> bytes:
    return _encode((experiment, *subject))


def parse_key(key: bytes) -> tuple[str, Subject]:
    experiment, kind, item = _decode_key(key)
    return experiment, PURGE if (kind, item) == PURGE else Subject(kind, item)


def merge(mine: Facts, theirs: Facts) -> Facts:
    """The later of each fact. A purge voids all that was said before it."""
    merged = mine | {
        subject: fact for subject, fact in theirs.items() if subject not in mine or fact > mine[subject]
    }
    # A purge's fact is revised when its topic gets an id. That must not undo a later purge.
    if purge_of(mine) != purge_of(theirs):
        merged[PURGE] = max(mine, theirs, key=purge_of)[PURGE]
    purged_at = purge_of(merged)
    return {subject: fact for subject, fact in merged.items() if fact.revision >= purged_at}


def purge_of(facts: Facts) -> int:
    return int(msgspec.json.decode(facts[PURGE].value)["purge"]) if PURGE in facts else 0


def values_of(record: Record) -> dict[Subject, bytes]:
    values: dict[Subject, Any] = {
        Subject("definition"): record.definition,
        Subject("applied"): record.applied,
        PURGE: record.purge and {"purge": record.purge, "purged_before": record.purged_before},
        **{Subject("paused", arm): True for arm in record.paused},
        **{Subject("cuts", f"{start} {end}"): (start, end) for start, end in record.cuts},
        **{Subject("forgotten", item): value for item, value in record.forgotten.items()},
        **{Subject("reserved", str(item)): value for item, value in record.reserved.items()},
    }
    return {
        subject: _encode(msgspec.to_builtins(value, str_keys=True))
        for subject, value in values.items()
        if value
    }


def record_of(facts: Facts) -> Record:
    """The reverse of `values_of`."""
    fields: dict[str, Any] = {"paused": [], "cuts": [], "forgotten": {}, "reserved": {}}
    for (kind, item), fact in facts.items():
        if not fact.value:
            continue
        value = msgspec.json.decode(fact.value)
        if kind == "purge":
            fields |= value
        elif kind in ("paused", "cuts"):
            fields[kind].append(item if kind == "paused" else value)
        elif kind in ("forgotten", "reserved"):
            fields[kind][item] = value
        else:
            fields[kind] = value
    return msgspec.convert(fields | {"cuts": sorted(fields["cuts"])}, Record, str_keys=True)


def changes_to(facts: Facts, values: Mapping[Subject, bytes], revision: int) -> Facts:
    """The facts that make `facts` say these values, and nothing else."""
    taken_back = {subject: b"" for subject, fact in facts.items() if fact.value}
    return {
        subject: Fact(revision, value)
        for subject, value in (taken_back | dict(values)).items()
        if subject not in facts or facts[subject].value != value
    }


def facts_of_settings(settings: Stored) -> Facts:
    return {
        Subject("setting", name): Fact(each.revision, _encode(each.value)) for name, each in settings.items()
    }


def settings_of(facts: Facts) -> Stored:
    return {
        subject.item: Revised(fact.revision, msgspec.json.decode(fact.value))
        for subject, fact in facts.items()
    }
