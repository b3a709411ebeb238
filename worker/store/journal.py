"""The journal: a Redis stream with one entry for each change to a shard's counts.

Writers only append to it. The fold moves it into the stored counts every few seconds, and each serving
process applies it to its own copy as it comes.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import lz4.block
import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray
from redis.exceptions import ResponseError

from worker.bandit.evidence import Ints
from worker.bandit.groups import run_starts
from worker.store.keys import Keys
from worker.store.session import Command, Session, StaleError

Rows = NDArray[Any]
# What the impressions of one second add to a cell. A reward counts at the time of its impression.
DELTA = np.dtype(
    [
        ("cell", "<u4"),
        ("second", "<u4"),
        # Impressions, reward sum, sum of squared rewards, and impressions that have a decision id.
        ("sums", "<f8", 4),
    ]
)
# A rewarded decision, by how long its reward took. The count is -1 for one that is taken back.
DELAY = np.dtype([("cell", "<u4"), ("bin", "u1"), ("count", "i1")])
# A serving process's selections of a cell, and the cell's pending pulls as that process saw them.
SELECTED = np.dtype(
    [("cell", "<u4"), ("selections", "<f8"), ("mark", "<f8"), ("impressions", "<f8"), ("settled", "<f8")]
)
_SEQUENCE_BITS = 20
_ENTRIES_AT_ONCE = 25


class Entry(msgspec.Struct, omit_defaults=True):
    """Its rows are packed by `pack`."""

    time: float  # of deltas, by Redis's clock, so that no writer's wrong clock can fade the sums
    deltas: bytes = b""
    cut_deltas: bytes = b""  # these go into the history only
    delays: bytes = b""
    selections: bytes = b""
    writer: str = ""  # of the selections
    # The rest is for when an operator has changed what counts.
    recounted: dict[int, bytes] = {}  # blocks whose sums are replaced
    freed: list[int] = []  # cells whose selections are dropped


class Appended(NamedTuple):
    """An entry as it was read, with its rows unpacked."""

    id: int
    entry: Entry
    deltas: Rows
    delays: Rows
    selections: Rows


class GapError(StaleError):
    """The reader must start again from the stored counts."""


_decode = msgspec.msgpack.Decoder(Entry).decode


def pack(rows: Rows) -> bytes:
    """All the rows' first bytes, then all their second, and so on. Most are then in runs, which compress."""
    by_byte = rows.view(np.uint8).reshape(len(rows), rows.itemsize).T
    return bytes(lz4.block.compress(by_byte.tobytes())) if len(rows) else b""


def unpack(packed: Iterable[bytes | None], dtype: np.dtype[Any]) -> Rows:
    parts = (np.frombuffer(lz4.block.decompress(each), np.uint8) for each in packed if each)
    return np.frombuffer(b"".join([part.reshape(dtype.itemsize, -1).T.tobytes() for part in parts]), dtype)


def concatenate(parts: Iterable[Rows], dtype: np.dtype[Any]) -> Rows:
    """`np.concatenate` copies such rows field by field, which is several times slower."""
    return np.frombuffer(b"".join([part.view(np.uint8).data for part in parts]), dtype)


def deltas_of(cells: ArrayLike, milliseconds: NDArray[Any], *sums: ArrayLike) -> Rows:
    deltas = np.empty(len(milliseconds), DELTA)
    deltas["cell"], deltas["second"] = cells, milliseconds // 1000
    for column, values in enumerate(sums):
        deltas["sums"][:, column] = values
    return deltas


def merged(deltas: Rows) -> Rows:
    """One row for each cell and second, in that order."""
    return merged_by(deltas, deltas["cell"].astype(np.int64) << 32 | deltas["second"])[0]


def merged_by(deltas: Rows, keys: Ints) -> tuple[Rows, Ints]:
    """One row for each key, and those keys in order."""
    order = keys.argsort()
    starts = np.flatnonzero(run_starts(keys[order]))
    rows: Rows = deltas.take(order[starts])
    if len(rows) < len(deltas):
        rows["sums"] = np.add.reduceat(deltas["sums"].take(order, 0), starts)
    return rows, keys[order[starts]]


def id_text(entry_id: int) -> str:
    return "{}-{}".format(*divmod(entry_id, 1 << _SEQUENCE_BITS))


def id_at(seconds: float) -> int:
    """The first id of that moment, by Redis's clock."""
    return int(seconds * 1000) << _SEQUENCE_BITS


def append(keys: Keys, entry: Entry, entry_id: int | None = None) -> Command:
    text = "*" if entry_id is None else id_text(entry_id)
    return ("XADD", keys["journal"], text, "entry", msgspec.msgpack.encode(entry))


def keep_ids_in_range(session: Session, latest: int) -> None:
    """While Redis's clock is behind the journal, only the ids' sequence grows. It must fit in its bits."""
    milliseconds, sequence = divmod(latest, 1 << _SEQUENCE_BITS)
    if sequence >= 1 << _SEQUENCE_BITS - 1:
        entry = msgspec.msgpack.encode(Entry(time.time()))
        with suppress(ResponseError):  # the journal has moved on by itself
            session.call("XADD", session.keys["journal"], f"{milliseconds + 1}-*", "entry", entry)


def read_after(session: Session, entry_id: int) -> Iterator[Appended]:
    """The entries after that one. Raises GapError if it was trimmed or lost, as some of them may be too."""
    while True:
        reply = session.call(
            "XRANGE", session.keys["journal"], id_text(entry_id), "+", "COUNT", _ENTRIES_AT_ONCE
        )
        if not reply or reply[0][0].decode() != id_text(entry_id):
            raise GapError("the journal does not go on from where it was read")
        for text, (_, packed) in reply[1:]:
            milliseconds, sequence = map(int, text.split(b"-"))
            entry_id, entry = (milliseconds << _SEQUENCE_BITS) + sequence, _decode(packed)
            parts = ((entry.deltas, DELTA), (entry.delays, DELAY), (entry.selections, SELECTED))
            yield Appended(entry_id, entry, *(unpack([data], dtype) for data, dtype in parts))
        if len(reply) < _ENTRIES_AT_ONCE:
            return


def holds(session: Session, entry_id: int) -> bool:
    return bool(session.call("XRANGE", session.keys["journal"], id_text(entry_id), id_text(entry_id)))
