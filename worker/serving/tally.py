"""One experiment's counts, as this process last read them from the store."""

from functools import cached_property

import numpy as np

from worker.bandit.delay import recency_at
from worker.bandit.evidence import Bools, Floats, Ints
from worker.bandit.groups import sums_by
from worker.schema.batch import Numbering
from worker.store.counts import CELLS_A_BLOCK, RECENCY, TOTALS, Counts, fading
from worker.store.history import DAY
from worker.store.names import CellIndex, Pages


class Tally(CellIndex):
    """Its arrays are by cell. They are gathered from the shard's counts when they are first asked for."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def grow_to(self, pages: Pages) -> None:
        super().grow_to(pages)
        self.__dict__.pop("_places", None)
        self.counts_changed()
        self.selections_changed()

    def narrowed_to(self, arms: Numbering) -> "Tally":
        """The present cells of these arms alone, numbered as they are there. It does not grow."""
        places = np.full(len(self.arms) + 1, -1)  # the last is for the arms that have no cell
        places[[self.arms.get(arm, -1) for arm in arms]] = np.arange(len(arms))
        narrow, cells = Tally(self._counts), np.flatnonzero(places[self.arm] >= 0)
        narrow.pages, narrow.arms, narrow.segments = self.pages, arms, self.segments
        narrow.numbers, narrow.segment = self.numbers[cells], self.segment[cells]
        narrow.arm = places[self.arm[cells]]
        return narrow

    def counts_changed(self) -> None:
        self.__dict__.pop("totals", None)

    def selections_changed(self) -> None:
        self.__dict__.pop("selections", None)

    def active_arms(self, now: float) -> Bools:
        """By arm. One is idle if it holds no place under the caps and was not selected in the last day."""
        until = np.where(self.counted_until > 0, self.counted_until, self.kept_until)
        is_active = (until > now) | (self.selections[:, 3] > now - DAY)
        return np.bincount(self.arm[is_active], minlength=len(self.arms)) > 0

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

    def recency_at(self, now: float) -> Floats:
        """By block, that of all the experiment's joined impressions, which `delays` is weighed against."""
        blocks, own = self._counts.blocks, list(self.pages)
        left = recency_at(np.maximum(now - blocks["as_of"][own], 0.0))
        recency: Floats = np.einsum("bcs,bs->bs", blocks["sums"][own, :, RECENCY], left)
        return recency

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
