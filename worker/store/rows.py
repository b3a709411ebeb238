"""An experiment's rows as arrays. `lua/lib/rows.lua` says what each kind holds."""

from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Floats, Ints

FIELD = np.dtype([("kind", "S1"), ("first", "<u4"), ("second", "<u4")])
_WIDTHS = {b"t": 3, b"m": 6, b"h": 3, b"s": 4, b"d": 1}


class Rows:
    def __init__(self, fields: bytes, values: list[bytes]) -> None:
        self._fields = np.frombuffer(fields, FIELD)
        self._values = values
        self._kinds = fields[:: FIELD.itemsize]

    @classmethod
    def of(cls, pages: Iterable[dict[bytes, bytes]]) -> "Rows":
        """From a scan of a hash."""
        found = {field: value for page in pages for field, value in page.items()}
        return cls(b"".join(found), list(found.values()))

    def __contains__(self, kind: bytes) -> bool:
        return kind in self._kinds

    def only(self, kinds: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The fields of these kinds with their values, undecoded."""
        pairs = zip(self._fields.view(f"V{FIELD.itemsize}").tolist(), self._values, strict=True)
        return compress(pairs, map(kinds.__contains__, self._kinds))

    def _of_kind(self, kind: bytes) -> tuple[NDArray[np.void], list[bytes]]:
        wanted = self._fields["kind"] == kind
        return self._fields.compress(wanted), list(compress(self._values, wanted.tolist()))

    def numbers(self, kind: bytes) -> tuple[Ints, Ints, Floats]:
        """The two numbers of each field of this kind, and its values."""
        fields, values = self._of_kind(kind)
        table = np.frombuffer(b"".join(values), "<f8").reshape(-1, _WIDTHS[kind])
        return fields["first"].astype(np.intp), fields["second"].astype(np.intp), table

    def names(self) -> dict[int, list[str]]:
        """Each cell's arm, segment and group."""
        fields, values = self._of_kind(b"n")
        parts = ([part.decode() for part in value.split(b"\xff")] for value in values)
        return dict(zip(fields["first"].tolist(), parts, strict=True))
