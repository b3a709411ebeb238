"""An experiment as this process knows it: its record, its counts, and the arms that it chooses among."""

from collections.abc import Callable

import numpy as np

from worker.bandit.choice import Rules
from worker.bandit.evidence import Ints
from worker.schema.batch import Numbering
from worker.schema.definitions import Definition, Record
from worker.serving.estimator import Estimator
from worker.serving.tally import Tally
from worker.store.counts import Counts
from worker.store.names import Pages, extends

DEFAULTS = Definition(["any"])
_FEW_ARMS = 100


class Experiment:
    """`tally` has every arm there has ever been, for reports. Choosing goes by `arms`, which leaves out an
    idle one until it is declared or a request names it: so last year's arms cost a choice nothing.
    """

    def __init__(self, name: str, clock: Callable[[], float], record: Record, counts: Counts) -> None:
        self.name, self.clock, self._counts = name, clock, counts
        # These grow, so that what was worked out from the experiment can be kept till then: `version` with
        # every change, and `news` with all but this process's own selections.
        self.version = self.news = 0
        self.pages: Pages = {}
        self._tally, self._estimated_arms = Tally(counts), 0
        self._estimator: Estimator | None = None
        self.record = record
        self.reset_arms()

    def reset_arms(self) -> None:
        """Any place in `arms` that was handed out is void."""
        self.arms = Numbering()
        self.is_cluttered = False  # `arms` has gathered so many idle ones that it should be reset
        self.set_record(self.record)

    def set_record(self, record: Record) -> None:
        self.record, self.definition = record, record.definition or DEFAULTS
        self.holdout = self.definition.holdout
        self.rules: Rules = self.definition.rules()
        # Arms as places in `arms`.
        declared = list(map(self.arms.add, record.arms))
        self.paused = set(map(self.arms.add, sorted(record.paused)))
        self.candidate_list = [at for at in declared if at not in self.paused]
        self.candidates: Ints = np.array(self.candidate_list, np.intp)
        self.set_pages(self.pages)

    def set_pages(self, pages: Pages) -> bool:
        """Returns whether every cell is still there. Thousands may come at once, so indexing them waits."""
        if not (is_extension := extends(pages, self.pages)):
            self._tally = Tally(self._counts)
        self._counts.reserve(max(pages, default=-1) + 1)
        self.pages, self._estimator = pages, None
        self.counts_changed()
        return is_extension

    @property
    def exists(self) -> bool:
        """It is declared, or something was counted for it."""
        cells = (cell for page in self.pages.values() for cell in page.cells)
        return self.record.definition is not None or any(cell and cell.arm for cell in cells)

    @property
    def tally(self) -> Tally:
        if self.pages and self._tally.pages is not self.pages:
            self._tally.grow_to(self.pages)
        return self._tally

    @property
    def estimator(self) -> Estimator:
        """That of `arms`, to which it adds those that are not idle: a policy may pool them."""
        tally = self.tally
        if not self._estimator:
            active = np.flatnonzero(tally.active_arms(self.clock())).tolist()
            for place in active:
                self.arms.add(tally.arms.listed[place])
            in_use = len(active) + len(self.record.arms) + len(self.paused)
            self.is_cluttered = len(self.arms) > 2 * in_use + _FEW_ARMS
        if not self._estimator or self._estimated_arms != len(self.arms):
            self._estimated_arms = len(self.arms)
            self._estimator = Estimator(tally.narrowed_to(self.arms), self.record, self.clock)
        return self._estimator

    def counts_changed(self) -> None:
        self.selections_changed(is_news=True)
        self._tally.counts_changed()
        if self._estimator:
            self._estimator.counts_changed()

    def selections_changed(self, is_news: bool) -> None:
        self.version += 1
        self.news += is_news
        self._tally.selections_changed()
        if self._estimator:
            self._estimator.tally.selections_changed()
