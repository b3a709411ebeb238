"""From Kafka records to a batch of events. Work is done by column, and names are checked once a batch."""

import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from worker.bandit.evidence import Ints
from worker.ingest.records import Records
from worker.kafka import Unreadable
from worker.schema import limits
from worker.schema.batch import (
    BAD,
    EVENT,
    IMPRESSION,
    INDEX_BITS,
    OTHER_TYPE,
    REWARD,
    Batch,
    Cell,
    SeenCells,
)
from worker.schema.documents import JSON_ERRORS, split_array, strip
from worker.schema.events import Mapping, Shape, read_mapping, type_word
from worker.schema.requests import HOLDOUT, Problem
from worker.schema.timestamps import record_times
from worker.settings import Settings

_LONG_BYTES = 1 << 20
# The cells that were seen are remembered up to this size, which holds as many as the default cap allows.
_REMEMBERED_BYTES, _BYTES_A_CELL = 64 << 20, 280
_NESTING = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def split(records: Records) -> Batch:
    """A batch whose events have their place, time and bytes, and are not yet decoded."""
    values, events = records.values, np.zeros(len(records.values), EVENT)
    events["partition"], events["place"] = records.partition, records.offsets << INDEX_BITS
    events["time"] = record_times(records.times)
    batch = Batch(list(records.ends), events, values, {})
    longest = limits.RECORD_BYTES
    if all(type(value) is bytes and value and value[0] == 123 and len(value) <= longest for value in values):
        return batch  # each starts with "{"
    batch.values, firsts = [], []
    for value in values:
        firsts.append(len(batch.values))
        elements = _elements(value)
        if isinstance(elements, Problem):
            batch.problems[len(batch.values)], elements = elements, [value]
        batch.values += elements
    sizes = np.diff([*firsts, len(batch.values)])
    batch.events = np.repeat(events, sizes)
    batch.events["place"] += np.arange(len(batch.values)) - np.repeat(firsts, sizes)
    return batch


def _elements(value: bytes) -> list[Any] | Problem:
    if isinstance(value, Unreadable):
        return value.problem
    if len(value) > limits.RECORD_BYTES:
        return Problem("too_large", f"the record has {len(value)} bytes; the limit is {limits.RECORD_BYTES}")
    if not (value := strip(value)):
        return Problem("empty", "the record has no value")
    if not value.startswith(b"["):
        return [value]
    try:
        elements = split_array(value) if len(value) <= _LONG_BYTES else _split_long(value)
    except ValueError as error:
        return Problem("invalid_json", str(error))
    if len(elements) > limits.EVENTS_PER_RECORD:
        return Problem("too_large", f"the record is over the limit of {limits.EVENTS_PER_RECORD} events")
    return elements


def _split_long(array: bytes) -> list[bytes]:
    """Like `split_array`, but it stops past the limit on events, and builds nothing of what they hold.

    A parser can take forty times an array's size in memory. This only looks for the array's own commas.
    """
    unescaped = np.frombuffer(array.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    cuts, depth, in_string = [0], 0, False
    for start in range(0, len(array), _LONG_BYTES):
        chunk = unescaped[start : start + _LONG_BYTES]
        quoted = np.logical_xor.accumulate(chunk == ord('"')) ^ in_string
        depths = depth + np.cumsum(_NESTING[chunk] * ~quoted, dtype=np.int32)
        cuts += (start + np.flatnonzero((chunk == ord(",")) & (depths == 1) & ~quoted)).tolist()
        depth, in_string = depths[-1], quoted[-1]
        if len(cuts) > limits.EVENTS_PER_RECORD:
            break
    else:
        if depth or in_string or not array.endswith(b"]"):
            raise ValueError("JSON is malformed: the array is not closed")
    bounds = pairwise([*cuts[: limits.EVENTS_PER_RECORD + 1], len(array) - 1])
    elements = [strip(array[start + 1 : end]) for start, end in bounds]
    return [] if elements == [b""] else elements


class _Cells(dict[Any, int]):
    """Numbers cells by their fields as written. A bad one gets minus its problem's number."""

    def __init__(self) -> None:
        self.seen = SeenCells()
        self.problems = [Problem("", "")]
        self.size = 0  # roughly, in bytes

    def __missing__(self, written: tuple[Any, ...]) -> int:
        # Wide traffic has many cells but few names, so they share their strings.
        written = experiment, arm, segment, group = tuple(map(self._shared, written))
        self.size += _BYTES_A_CELL
        try:
            cell = Cell(
                limits.optional_name(experiment, "experiment"),
                limits.optional_name(arm, "arm"),
                limits.optional_name(segment, "segment"),
                HOLDOUT if group and type_word(group) == HOLDOUT else "",
            )
        except ValueError as error:
            self[written] = -len(self.problems)
            self.problems.append(Problem("invalid_field", str(error)))
        else:
            self[written] = len(self.seen)
            self.seen.append(cell)
        return self[written]

    def _shared(self, name: Any) -> Any:
        if type(name) is not str:
            return name
        shared = sys.intern(name)
        self.size += sys.getsizeof(name) * (shared is name)
        return shared


class Decoder:
    def __init__(self, settings: Settings, mapping: Mapping | None = None) -> None:
        mapping = mapping or read_mapping(settings.mapping)
        self._cells = _Cells()
        self._type = Shape({"type": mapping.type})
        self._shapes = {
            IMPRESSION: Shape(mapping.impressions.sources()),
            REWARD: Shape(mapping.rewards.sources()),
        }
        # By topic: the kind of all its events, or the kind that each word in `type` stands for.
        self._kinds: dict[str, Any] = {}
        is_shared = len(settings.event_topics) == 1
        for kind, topic, words in (
            (
                IMPRESSION,
                settings.topic("impressions"),
                mapping.impressions.types or ["impression"] * is_shared,
            ),
            (REWARD, settings.topic("rewards"), mapping.rewards.types or ["reward"] * is_shared),
        ):
            named = {type_word(word): kind for word in words}
            self._kinds[topic] = self._kinds.get(topic, {}) | named if named else kind

    def decode(self, batch: Batch) -> Batch:
        """Fills in what the events say. Each row ends with a kind, and each BAD one with a problem."""
        events = batch.events
        events["kind"][list(batch.problems)] = BAD
        for topic in {partition.topic for partition in batch.partitions}:
            of_topic = np.array([partition.topic == topic for partition in batch.partitions])
            rows = np.flatnonzero(of_topic[events["partition"]] & (events["kind"] != BAD))
            kinds = self._kinds.get(topic, BAD)
            events["kind"][rows] = self._read_types(batch, rows, kinds) if isinstance(kinds, dict) else kinds
        if self._cells.size > _REMEMBERED_BYTES or self._cells.seen.purged > len(self._cells.seen) // 4:
            self._cells = _Cells()
        cells, batch.cells = self._cells, self._cells.seen
        for kind, shape in self._shapes.items():
            if len(rows := np.flatnonzero(events["kind"] == kind)):
                _read_fields(batch, rows, shape, kind, cells)
        bad = list(batch.problems)
        events["kind"][bad], events["cell"][bad] = BAD, 0
        return batch

    def decision_id(self, batch: Batch, row: int) -> str | int | None:
        """A decoded event's id, of which the batch keeps only a hash."""
        shape = self._shapes[batch.events["kind"][row]]
        found: str | int | None = shape.getter("decision_id")(shape.decode(batch.values[row]))
        return found

    def _read_types(self, batch: Batch, rows: Ints, kinds: dict[str, int]) -> Ints:
        words = list(map(self._type.getter("type"), _parse(batch, rows, self._type)))
        known = {word: BAD if word is None else kinds.get(type_word(word), OTHER_TYPE) for word in set(words)}
        found = np.fromiter(map(known.__getitem__, words), np.intp, len(words))
        _refuse(batch, rows[found == BAD], "missing_field", f"`{self._type.sources['type']}` is missing")
        return found


def _parse(batch: Batch, rows: Ints, shape: Shape) -> list[Any]:
    first, last = (rows[0], rows[-1] + 1) if len(rows) else (0, 0)
    values = (
        batch.values[first:last]
        if last - first == len(rows)
        else [batch.values[row] for row in rows.tolist()]
    )
    parsed: list[Any] = []
    remaining = map(shape.decode, values)
    while len(parsed) < len(values):
        try:
            parsed.extend(remaining)  # keeps what came before a failure, and goes on after it
        except JSON_ERRORS as error:
            reason = "invalid_field" if isinstance(error, msgspec.ValidationError) else "invalid_json"
            batch.problems[int(rows[len(parsed)])] = Problem(reason, str(error))
            parsed.append(shape.blank)
    return parsed


def _refuse(batch: Batch, rows: Ints, reason: str, message: str) -> None:
    """An event keeps the first problem found in it."""
    for row in rows.tolist():
        batch.problems.setdefault(row, Problem(reason, message))


def _numbers(getter: Callable[[Any], Any], parsed: Sequence[Any]) -> tuple[Any, Any]:
    """A column, and where it is absent."""
    column = list(map(getter, parsed))
    absent = column.count(None)
    if absent in (0, len(column)):
        return np.array(0 if absent else column, float), np.full(len(column), bool(absent))
    return np.array(column, float), np.array([value is None for value in column])


def _read_fields(batch: Batch, rows: Ints, shape: Shape, kind: int, cells: _Cells) -> None:
    events, parsed, size = batch.events, _parse(batch, rows, shape), len(rows)

    def require(field: str, absent: Any, unless: str = "") -> None:
        _refuse(batch, rows[absent], "missing_field", f"`{shape.sources[field]}` is missing{unless}")

    written = map(shape.getter("experiment", "arm", "segment", "group"), parsed)
    cell = np.fromiter(map(cells.__getitem__, written), np.intp, size)
    for row, number in zip(rows[cell < 0].tolist(), cell[cell < 0].tolist(), strict=True):
        batch.problems.setdefault(row, cells.problems[-number])
    events["cell"][rows] = cell = cell.clip(0)
    batch.cells.index_new()
    require("experiment", batch.cells.experiment_of[cell] == 0)

    ids = [b"" if each is None else f"{each}".encode() for each in map(shape.getter("decision_id"), parsed)]
    lengths = np.fromiter(map(len, ids), np.intp, size)
    too_long = f"`decision_id` is over the limit of {limits.NAME_BYTES} bytes"
    _refuse(batch, rows[lengths > limits.NAME_BYTES], "invalid_field", too_long)
    events["joined"][rows] = joined = lengths > 0
    events["id"][rows] = np.fromiter(map(xxh3_64_intdigest, ids), np.uint64, size)

    no_arm = ~batch.cells.has_arm[cell]
    if kind == IMPRESSION:
        require("arm", no_arm)
    else:
        require("arm", no_arm & ~joined, f", and so is `{shape.sources['decision_id']}`")
        events["reward"][rows], absent = _numbers(shape.getter("reward"), parsed)
        require("reward", absent)

    counts, absent = _numbers(shape.getter("event_count"), parsed)
    events["count"][rows] = counts = np.where(absent, 1.0, counts)
    _refuse(
        batch, rows[joined & (counts != 1)], "invalid_field", "`event_count` cannot go with a `decision_id`"
    )
