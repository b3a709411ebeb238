"""Format 1's join state as rows of the join table.

Both formats hash a decision to the same key and the same bucket, so each bucket is converted on its own.
An old bucket is its decisions' *entries* end to end:

    8 bytes   the key
    4 bytes   the second from which it is retained
    1 byte    1 if it has a reward without an impression
    1 byte    the length of what follows
    then      two MessagePack numbers for each report: its milliseconds since that second, doubled, and plus
              one for a reward; and its cell, counted within its experiment, or its reward
"""

from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Floats, Ints
from worker.bandit.groups import run_starts
from worker.schema.timestamps import record_times
from worker.store.join import REPORT, Reports
from worker.store.join_table import ROW, encode

_HEAD = np.dtype([("key", "<u8"), ("retained_from", "<u4"), ("is_waiting", "u1"), ("length", "u1")])
# How many bytes a MessagePack number takes, by its first: small integers, floats, unsigned and signed ones.
_NUMBER_BYTES = np.ones(256, np.intp)
_NUMBER_BYTES[0xCA:0xD4] = (5, 9, 2, 3, 5, 9, 2, 3, 5, 9)
_ARRAY = b"\xdd"


class Converted(NamedTuple):
    buckets: list[bytes]
    rows: int
    decisions: int


def convert(buckets: list[bytes]) -> Converted:
    data = np.frombuffer(b"".join(buckets), np.uint8)
    edges = np.cumsum([0, *map(len, buckets)])
    entry_bytes = np.append(data[_HEAD.itemsize - 1 :].astype(np.intp) + _HEAD.itemsize, 0)
    entries = _walk(edges[:-1], edges[1:], entry_bytes)
    rows = encode(_reports(data, entries), is_migrated=True)
    first_rows = np.append(np.flatnonzero(run_starts(rows["key"])), len(rows))
    ends, packed = first_rows[entries.searchsorted(edges)] * ROW.itemsize, rows.tobytes()
    return Converted([packed[a:b] for a, b in pairwise(ends.tolist())], len(rows), len(entries))


def _walk(starts: Ints, ends: Ints, sizes: Ints) -> Ints:
    """Where the items of many spans begin, in order. `sizes` gives an item's size by where it begins."""
    found = []
    while len(starts):
        found.append(starts)
        starts = starts + sizes[starts]
        starts, ends = starts[starts < ends], ends[starts < ends]
    return np.sort(np.concatenate(found))


def _reports(data: NDArray[np.uint8], entries: Ints) -> Reports:
    head_bytes = entries[:, None] + np.arange(_HEAD.itemsize)
    heads, bodies = data[head_bytes].view(_HEAD)[:, 0], entries + _HEAD.itemsize
    numbers = _walk(bodies, bodies + heads["length"], _NUMBER_BYTES[data])
    marks, values = _decode(np.delete(data, head_bytes).tobytes(), len(numbers)).reshape(-1, 2).T
    heads = heads[entries.searchsorted(numbers[::2]) - 1]
    milliseconds, is_reward = np.divmod(marks + heads["retained_from"] * 2000.0, 2)

    reports = np.zeros(len(heads), REPORT)
    reports["key"], reports["retained_from"] = heads["key"], heads["retained_from"]
    reports["time"] = record_times(milliseconds.clip(0, 2**62).astype(np.intp))
    reports["is_reward"], reports["is_first"] = is_reward, run_starts(heads["key"])
    reports["reward"], reports["cell"] = values * is_reward, values * (1 - is_reward)
    reports["is_waiting"] = reports["is_first"] & (heads["is_waiting"] > 0)
    return reports


def _decode(numbers: bytes, count: int) -> Floats:
    return np.array(msgspec.msgpack.decode(_ARRAY + count.to_bytes(4, "big") + numbers), float)
