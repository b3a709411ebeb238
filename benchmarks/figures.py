"""A measured figure, and the table of them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table


@dataclass
class Figure:
    """With a peer, the target is on the ratio of the two values; without, on the value.

    A value that could not be measured is NaN, and misses its target.
    """

    name: str
    value: float
    unit: str
    peer: str = ""
    peer_value: float = 0.0
    least: float | None = None
    most: float | None = None

    @property
    def score(self) -> float:
        return self.value / self.peer_value if self.peer else self.value

    @property
    def target(self) -> str:
        if self.least is None and self.most is None:
            return ""
        return (f"≥ {self.least:g}" if self.most is None else f"≤ {self.most:g}") + "x" * bool(self.peer)

    @property
    def missed(self) -> bool:
        least = -math.inf if self.least is None else self.least
        most = math.inf if self.most is None else self.most
        return bool(self.target) and not least <= self.score <= most


def number(value: float) -> str:
    if math.isnan(value):
        return "unknown"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show(title: str, figures: Iterable[Figure]) -> None:
    value, peer, ratio = (Column(name, justify="right") for name in ("worker", "peer", "ratio"))
    table = Table("figure", value, "unit", "beside", peer, ratio, "target", "", title=title, box=box.SIMPLE)
    for each in figures:
        beside = (number(each.peer_value), f"{each.score:.2f}x") if each.peer else ("", "")
        verdict = "MISSED" if each.missed else each.target and "met"
        cells = each.name, number(each.value), each.unit, each.peer, *beside, each.target, verdict
        table.add_row(*cells, style="red" if each.missed else None)
    Console(markup=False, width=None if Console().is_terminal else 190).print(table)
