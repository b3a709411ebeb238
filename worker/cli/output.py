"""Printing for people. Users' text stays text: no markup, no control characters, no formulas."""

import csv
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import starmap, zip_longest

import click
from rich.cells import cell_len

from worker.errors import UserError


def printable(text: object) -> str:
    if (text := str(text)).isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def no_experiment(name: str) -> UserError:
    return UserError(f"there is no experiment {name!r}; `bandit-worker stats` lists them")


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%MZ")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[int] = ()) -> None:
    """The columns at `numbers` are aligned right."""
    lines = [list(header), *(list(map(printable, row)) for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
    lines.insert(1, ["─" * width for width in widths])

    def padded(at: int, text: str) -> str:
        spaces = " " * (widths[at] - cell_len(text))
        return spaces + text if at in numbers else text + spaces

    click.echo("\n".join("  ".join(starmap(padded, enumerate(line))).rstrip() for line in lines))


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The byte order mark makes Excel read UTF-8, and the apostrophe keeps a name from being a formula."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip(" ").startswith(
            ("=", "+", "-", "@", "\t", "\r", "\n")
        )
        return f"'{value}" if is_formula else value

    with open(sys.stdout.fileno(), "w", encoding="utf-8-sig", newline="", closefd=False) as out:
        csv.writer(out).writerows([header, *(map(cell, row) for row in rows)])
