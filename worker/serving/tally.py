"""One experiment's counts, as this process last read them from the store."""

from functools import cached_property

import numpy as np

from worker.bandit.evidence import Floats, Ints
from worker.bandit.groups import sums_by
from worker.store.counts import CELLS_A_BLOCK, TOTALS, Counts, fading
from worker.store.names import CellIndex, Pages


class Tally(CellIndex):
    """Its arrays are by cell. They are gathered from the shard's counts when they are first asked for."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def grow_to(self, pages: Pages) -> None:
        super().grow_to(pages)
        self._counts.reserve(max(pages, default=-1) + 1)
        self.__dict__.pop("_places", None)
        self.changed()

    def changed(self) -> None:
        self.__dict__.pop("totals", None)
        self.__dict__.pop("selections", None)

    @cached_property
    def _places(self) -> tuple[Ints, Ints]:
        return np.divmod(self.numbers, CELLS_A_BLOCK)

    @cached_property
    def totals(self) -> Floats:
        """Impressions, reward sum and sum of squares."""
        totals: Floats = self._counts.blocks["sums"][..., TOTALS][self._places]
        return totals

    @cached_property
    def selections(self) -> Floats:
        """Selections; and the outstanding ones, their mark and when they were written."""
        selections: Floats = self._counts.blocks["selections"][self._places]
        return selections

    @property
    def delays(self) -> Floats:
        """The experiment's rewarded decisions, by how long their rewards took."""
        delays: Floats = self._counts.blocks["delays"][list(self.pages)].sum(0)
        return delays

    def sums_at(self, now: float, half_life: float) -> Floats:
        """All the running sums, faded to that moment."""
        blocks, own = self._counts.blocks, np.array(sorted(self.pages), np.intp)
        left = fading(np.maximum(now - blocks["as_of"][own], 0.0), half_life)
        sums: Floats = blocks["sums"][self._places] * left[own.searchsorted(self._places[0])]
        return sums

    def in_segment(self, segment: str) -> Ints:
        """The cells of one segment; "" is that of the events which name none."""
        return np.flatnonzero(self.segment == self.segments.get(segment, -1))

    def by_arm(self, values: Floats, cells: Ints | slice = slice(None)) -> Floats:
        """Adds up some cells' values by arm: (C, N) to (K, N)."""
        return sums_by(self.arm[cells], values[cells], len(self.arms))

    def by_segment(self, values: Floats) -> Floats:
        return sums_by(self.segment, values, len(self.segments))
