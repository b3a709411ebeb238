"""The records of the experiments topic, and what a reading of them adds up to.

A record's key is that of a fact, and its value is JSON: the id of the store that wrote it, the fact's
revision, and the fact's value. Three more kinds of key stand beside the store's own:

- `claim`: a store's claim to the topic. Only the store with the winning claim, the *owner*, writes facts.
- `start`: where the store began to read events.
- `part`: a piece of a value that is too large for one record. It is named by a hash of its bytes, so a
  write that stops halfway leaves the earlier value whole.
"""

from collections import defaultdict
from typing import NamedTuple

import msgspec
import structlog
from xxhash import xxh3_128_hexdigest

from worker.schema.facts import (
    PURGE,
    STORE,
    Fact,
    Facts,
    Subject,
    merge,
    parse_key,
    purge_of,
    record_of,
    settings_of,
)
from worker.schema.store_settings import in_force
from worker.settings import Settings

log = structlog.get_logger()
START = Subject("start")
_CLAIM, _PART = "claim", "part"
_PART_BYTES = 500_000  # half of what brokers take by default
Values = dict[Subject, bytes]  # of one experiment's records


class _Entry(msgspec.Struct, omit_defaults=True):
    store: str
    revision: int
    value: msgspec.Raw = msgspec.Raw()  # absent for what was taken back, and where there are parts
    parts: tuple[str, ...] = ()


class Claim(NamedTuple):
    """The highest revision wins, and of equal ones the first that was written."""

    store: str
    revision: int = 0
    inherits: tuple[str, ...] = ()  # earlier owners, whose facts hold until they have been written anew

    def values(self) -> Values:
        fact = Fact(self.revision, msgspec.json.encode(self.inherits))
        return values_of(self.store, {Subject(_CLAIM, self.store): fact})


def values_of(store: str, facts: Facts) -> Values:
    values: Values = {}
    for subject, (revision, value) in facts.items():
        entry = _Entry(store, revision)
        if len(value) > _PART_BYTES:
            parts = [value[at : at + _PART_BYTES] for at in range(0, len(value), _PART_BYTES)]
            entry.parts = tuple(map(xxh3_128_hexdigest, parts))
            values |= {Subject(_PART, name): part for name, part in zip(entry.parts, parts, strict=True)}
        elif value:
            entry.value = msgspec.Raw(value)
        values[subject] = msgspec.json.encode(entry)
    return values


def is_part(subject: Subject) -> bool:
    return subject.kind == _PART


def _check(experiment: str, subject: Subject, fact: Fact) -> None:
    """Raises for a fact that no process could use. In Redis, it would stop them all."""
    if subject == START:
        float(fact.value)
    elif experiment == STORE:
        in_force(settings_of({subject: fact}), Settings().store_defaults())
    else:
        record_of({subject: fact})
        purge_of({subject: fact})


class Contents:
    """Compaction keeps the last record of a key, which a slow writer may have made an outdated one.

    So this keeps both the last records, to see what must be written again, and the latest facts.
    """

    def __init__(self) -> None:
        self.last: dict[str, Values] = defaultdict(dict)  # by experiment
        self.changed: set[str] = set()  # the reader takes experiments out as it sees to them
        self._claims: dict[str, Claim] = {}
        self._latest: dict[str, dict[str, Facts]] = defaultdict(dict)  # by experiment, then by store
        # Facts whose parts have not all been read. After compaction, a part may come later than its fact.
        self._partial: dict[str, dict[Subject, _Entry]] = defaultdict(dict)

    @property
    def owner(self) -> Claim | None:
        return max(self._claims.values(), key=lambda claim: claim.revision, default=None)

    def facts(self, experiment: str, owner: Claim) -> Facts:
        """The latest facts of the owner, and of those from which it inherits."""
        facts: Facts = {}
        for store in (owner.store, *owner.inherits):
            for subject, fact in self._latest[experiment].get(store, {}).items():
                facts[subject] = max(fact, facts.get(subject, fact))
        return facts

    def add(self, key: bytes | None, value: bytes | None) -> None:
        try:
            experiment, subject = parse_key(key or b"")
            self.changed.add(experiment)
            if value is None:
                self.last[experiment].pop(subject, None)
                if (experiment, subject.kind) == (STORE, _CLAIM):
                    self._claims.pop(subject.item, None)
            else:
                self.last[experiment][subject] = value
                if is_part(subject):
                    for waiting in self._partial.pop(experiment, {}).items():
                        self._add_entry(experiment, *waiting)
                else:
                    self._add_entry(experiment, subject, msgspec.json.decode(value, type=_Entry))
        except (ValueError, TypeError, KeyError) as error:
            log.warning("Passing over a record of the experiments topic that is no fact", cause=repr(error))

    def _add_entry(self, experiment: str, subject: Subject, entry: _Entry) -> None:
        if (experiment, subject.kind) == (STORE, _CLAIM):
            inherits = msgspec.json.decode(entry.value, type=tuple[str, ...])
            self._claims[entry.store] = Claim(entry.store, entry.revision, inherits)
            return
        parts = [self.last[experiment].get(Subject(_PART, name), b"") for name in entry.parts]
        if not all(parts):
            self._partial[experiment][subject] = entry
            return
        fact = Fact(entry.revision, b"".join(parts) or bytes(entry.value))
        _check(experiment, subject, fact)
        facts = self._latest[experiment].setdefault(entry.store, {})
        facts[subject] = max(fact, facts.get(subject, fact))
        if subject == PURGE:  # what it voids need not be remembered
            self._latest[experiment][entry.store] = merge(facts, {})
