"""HMGET and HSET for thousands of numbered fields, written in Redis's wire format by numpy.

Each event reads and writes a field of the join table. To make an object of each field and value, and have
hiredis pack those, would take a fifth of ingest's CPU.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Ints
from worker.store.session import Packed

_FIELD = np.dtype([("before", "S6"), ("number", "<u4")])
# numpy leaves out the NUL bytes at the end of a string, so `length` may be shorter than its room.
_FIELD_AND_LENGTH = np.dtype([("field", _FIELD), ("length", "S16")])


def _start(name: str, key: str, arguments: int) -> bytes:
    """Every word is followed by a line break, which is written here as the start of what comes next."""
    words = b"\r\n".join(b"$%d\r\n%b" % (len(word), word) for word in (name.encode(), key.encode()))
    return b"*%d\r\n%b" % (2 + arguments, words)


def _fields(numbers: NDArray[Any]) -> NDArray[Any]:
    fields = np.empty(len(numbers), _FIELD)
    fields["before"], fields["number"] = b"\r\n$4\r\n", numbers
    return fields


def command(name: str, key: str, numbers: NDArray[Any]) -> Packed:
    """HMGET or HDEL. A field is its number in four bytes, and there must be at least one."""
    return Packed(name, b"%b%b\r\n" % (_start(name, key, len(numbers)), _fields(numbers).tobytes()))


def hset(key: str, numbers: NDArray[Any], data: bytes, starts: Ints, ends: Ints) -> Packed:
    """Each field's value is a slice of the data."""
    lengths, inverse = np.unique(ends - starts, return_inverse=True)
    heads = np.empty(len(numbers), _FIELD_AND_LENGTH)
    heads["field"] = _fields(numbers)
    heads["length"] = np.array([b"\r\n$%d\r\n" % length for length in lengths.tolist()], "S16")[inverse]
    parts = [_start("HSET", key, 2 * len(numbers))] + [b"\r\n"] * (2 * len(numbers) + 1)
    parts[1:-1:2] = heads.view(f"S{heads.itemsize}").tolist()
    parts[2::2] = [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    return Packed("HSET", b"".join(parts))
