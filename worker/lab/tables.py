"""Reads a CSV file as people and spreadsheets save it, a chunk of rows at a time.

    for chunk in read_table(path, ["test", "arm", "impressions", "clicks"]):
        clicks = chunk.counts("clicks")
        chunk.require(clicks <= chunk.counts("impressions"), "clicks", "must not exceed the impressions")

Whatever cannot be read raises a UserError with the line, the value and the fix.
"""

import csv
import io
import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import chardet
import numpy as np
from numpy.typing import NDArray

from worker.errors import UserError

T = TypeVar("T")

_CELLS_A_CHUNK = 50_000
_HEADER_WITHIN = 50
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-"}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([., '])\d{3}(\1\d{3})*(?P<fraction>(?!\1)[.,]\d+)?")


@dataclass(frozen=True)
class Chunk:
    """Some rows. A column goes by the name asked for, or else by the header's."""

    path: Path
    lines: list[int]
    cells: dict[str, list[str]]
    decimal_mark: str

    @property
    def columns(self) -> list[str]:
        return list(self.cells)

    def __len__(self) -> int:
        return len(self.lines)

    def names(self, column: str) -> list[str]:
        """Text without the space around it. An empty cell is refused."""
        return list(self._parse(column, _name))

    def numbers(self, column: str, missing: float | None = None) -> NDArray[np.float64]:
        """Finite numbers, true and yes being 1. An empty cell gives `missing`, or is refused without it."""
        values = self._parse(column, lambda text: _number(text, self.decimal_mark, missing))
        return np.fromiter(values, float, len(self))

    def counts(self, column: str) -> NDArray[np.float64]:
        """Whole numbers from 0 up, with or without thousands separators."""
        parsed = self._parse(column, lambda text: _number(text, self.decimal_mark, whole=True))
        values = np.fromiter(parsed, float, len(self))
        self.require((values >= 0) & (values % 1 == 0), column, "must be a whole number, 0 or more")
        return values

    def where(self, column: str, value: str) -> "Chunk":
        """The rows, perhaps none, that have this text in this column."""
        keep = list(self._parse(column, lambda text: text.strip() == value))
        cells = {name: list(itertools.compress(cells, keep)) for name, cells in self.cells.items()}
        return Chunk(self.path, list(itertools.compress(self.lines, keep)), cells, self.decimal_mark)

    def require(self, good: NDArray[np.bool_], column: str, otherwise: str) -> None:
        """Refuses the first row that is not `good`; `otherwise` goes on from "the value ..."."""
        if not good.all():
            raise self._refusal(int(good.argmin()), column, otherwise)

    def _parse(self, column: str, parse: Callable[[str], T]) -> Iterator[T]:
        """Most columns have few distinct values, and each is parsed once."""
        cells, parsed = self.cells[column], {}
        for text in dict.fromkeys(cells):
            try:
                parsed[text] = parse(text)
            except ValueError as error:
                raise self._refusal(cells.index(text), column, str(error)) from None
        return map(parsed.__getitem__, cells)

    def _refusal(self, row: int, column: str, why: str) -> UserError:
        value = self.cells[column][row][:60]
        return UserError(f"{self.path}, line {self.lines[row]}, column {column!r}: {value!r} {why}.")


def read_table(
    path: Path, columns: Sequence[str] | None = None, optional: Sequence[str] = (), hint: str = ""
) -> Iterator[Chunk]:
    """Yields one or more chunks, none empty, of `columns` and of those of `optional` that the file has.

    Without `columns`, it gives every column that has a name. Names match whatever their case, spaces and
    underscores. `hint` is the fix to offer when a column is not there. The file is read once, so a pipe
    will do.
    """
    try:
        with path.open("rb", buffering=1 << 16) as raw:
            assert isinstance(raw, io.BufferedReader)
            encoding = chardet.detect(raw.peek(), include_encodings=_ENCODINGS)["encoding"]
            if encoding is None:
                raise UserError(f"{path} is not a text file. Unpack it, or save it as CSV.")
            with io.TextIOWrapper(raw, encoding, errors="backslashreplace", newline="") as text:
                yield from _chunks(path, text, columns, optional, hint)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _chunks(
    path: Path, text: Iterator[str], columns: Sequence[str] | None, optional: Sequence[str], hint: str
) -> Iterator[Chunk]:
    head = list(itertools.islice(text, _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        raise UserError(f"{path} is empty. It needs a header and rows.")
    above, delimiter = _find_header(head, columns or ())
    # Without `strict`, one open quote would swallow the rest of the file in silence.
    rest = itertools.chain(head[above:], text)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader)
        places = _places(f"{path}, line {above + 1}", header, columns, optional, hint)
        width, first, found = len(header), header[0], False
        size = max(_CELLS_A_CHUNK // width, 1)
        while True:
            rows, lines, start = [], [], reader.line_num
            for row in itertools.islice(reader, size):
                if len(row) != width or not row[0] or row[0] == first:
                    if row == header or not "".join(row).strip():
                        continue
                    if "".join(row[width:]).strip():
                        raise csv.Error(f"{len(row)} cells under a header of {width}")
                    row = (row + [""] * width)[:width]
                rows.append(row)
                lines.append(above + reader.line_num)
            if rows:
                found = True
                cells = {name: [row[at] for row in rows] for name, at in places.items()}
                yield Chunk(path, lines, cells, "," if delimiter == ";" else ".")
            elif reader.line_num == start:
                break
    except csv.Error as error:
        raise UserError(
            f"{path}, line {above + reader.line_num}: {error}. "
            f"Put a value that holds {delimiter!r} in double quotes, and close every quote."
        ) from None
    if not found:
        raise UserError(f"{path} has no rows under its header.")


def _find_header(head: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The lines above the header, and the delimiter. A title above it would mislead `csv.Sniffer`.

    The header is the first line with the most wanted names, else the fullest that is as wide as the rest.
    """
    wanted, scores = set(map(_key, columns)), {}
    for delimiter in ",;\t|":
        rows = [
            next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)) for line in head
        ]
        usual = statistics.mode(len(row) for row in reversed(rows) if row)
        for above, row in enumerate(rows):
            names = list(map(_key, row))
            filled = len(set(names[1:]) - {""})  # A first column of row numbers often has no name.
            scores[above, delimiter] = len(wanted.intersection(names)), len(row) >= usual > 1, filled, -above
    return max(scores, key=scores.__getitem__)


def _places(
    where: str, header: list[str], columns: Sequence[str] | None, optional: Sequence[str], hint: str
) -> dict[str, int]:
    names = [_name(cell) if cell.strip() else "" for cell in header]
    if set(names) <= {"0", "1", ""}:
        raise UserError(f"{where}: there is no header. Add a first line that names the columns.")
    places, keys = {}, list(map(_key, names))
    for column in [*(filter(None, names) if columns is None else columns), *optional]:
        among, name = (names, column) if column in names else (keys, _key(column))
        if among.count(name) > 1:
            raise UserError(f"{where}: two columns are named {column!r}. Rename one.")
        if name in among:
            places[column] = among.index(name)
        elif column not in optional:
            has = ", ".join(repr(name[:40]) for name in names[:30]) + (", ..." if names[30:] else "")
            fix = hint or f"The header must name {', '.join(columns or ())}."
            raise UserError(f"{where}: no column {column!r} among {has}. {fix}")
    return places


def _key(name: str) -> str:
    return re.sub(r"[\s_#-]", "", unicodedata.normalize("NFKC", name).casefold())


def _name(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty. Fill it in, or delete the row")
    return unicodedata.normalize("NFC", text.strip())


def _number(text: str, decimal_mark: str, missing: float | None = None, whole: bool = False) -> float:
    if decimal_mark == ".":
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _WORDS:
        return _WORDS[text]
    if text in _MISSING:
        if missing is None:
            raise ValueError("gives no number. Fill it in, or delete the row")
        return missing
    if grouped := _THOUSANDS.fullmatch(text):
        mark = grouped[1]
        if mark in " '" or grouped[2] or grouped["fraction"] or (whole and mark != decimal_mark):
            text = text.replace(mark, "")
        elif mark != decimal_mark:
            raise ValueError(
                f"may have a decimal mark or a thousands separator. Write {text.replace(mark, '')} "
                f"or {text.replace(mark, decimal_mark)}"
            )
    try:
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("is not a finite number. Write one like 1 or 0.25, or delete the row")
    return value
