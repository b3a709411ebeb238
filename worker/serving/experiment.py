"""An experiment as this process knows it: its record, its counts, and the arms that it chooses among."""

from collections.abc import Callable

import numpy as np

from worker.bandit.choice import Rules
from worker.bandit.evidence import Ints
from worker.schema.batch import Numbering
from worker.schema.definitions import Definition, Record
from worker.serving.estimator import Estimator
from worker.serving.tally import Tally

DEFAULTS = Definition(["any"])
_FEW_ARMS = 100


class Experiment:
    """`tally` has every arm there has ever been, for reports. Choosing goes by `arms`, which leaves out an
    idle one until it is declared or a request names it: so last year's arms cost a choice nothing.
    """

    def __init__(self, name: str, clock: Callable[[], float], record: Record, tally: Tally) -> None:
        self.name, self.clock = name, clock
        # These grow, so that what was worked out from the experiment can be kept till then: `version` with
        # every change, and `news` with all but this process's own selections.
        self.version = self.news = 0
        self.arms, self._estimated_arms = Numbering(), 0
        self.renew(record, tally)

    def renew(self, record: Record, tally: Tally) -> None:
        """After a change to the record or to the tally's cells."""
        self.record, self.tally = record, tally
        self.definition = record.definition or DEFAULTS
        self.holdout = self.definition.holdout
        self.rules: Rules = self.definition.rules()
        self._estimator: Estimator | None = None
        self.counts_changed()
        # Arms as places in `arms`, and the declared ones as places in `tally.arms` too.
        declared = list(map(self.arms.add, record.arms))
        self.paused = set(map(self.arms.add, sorted(record.paused)))
        self.candidate_list = [at for at in declared if at not in self.paused]
        self.candidates: Ints = np.array(self.candidate_list, np.intp)
        self.declared_in_tally: Ints = np.array(list(map(tally.arms.add, record.arms)), np.intp)
        active = np.flatnonzero(tally.active_arms(self.clock())).tolist()
        for place in active:
            self.arms.add(tally.arms.listed[place])
        in_use = len(active) + len(declared) + len(self.paused)
        # Whether `arms` has gathered so many idle ones that it should start afresh.
        self.is_cluttered = len(self.arms) > 2 * in_use + _FEW_ARMS

    @property
    def exists(self) -> bool:
        """It is declared, or something was counted for it."""
        return self.record.definition is not None or len(self.tally.numbers) > 0

    @property
    def estimator(self) -> Estimator:
        """That of `arms`."""
        if not self._estimator or self._estimated_arms != len(self.arms):
            self._estimated_arms = len(self.arms)
            self._estimator = Estimator(self.tally.narrowed_to(self.arms), self.record, self.clock)
        return self._estimator

    def counts_changed(self) -> None:
        self.selections_changed(is_news=True)
        self.tally.counts_changed()
        if self._estimator:
            self._estimator.counts_changed()

    def selections_changed(self, is_news: bool) -> None:
        self.version += 1
        self.news += is_news
        self.tally.selections_changed()
        if self._estimator:
            self._estimator.tally.selections_changed()
