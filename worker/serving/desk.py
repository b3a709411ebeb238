"""Choosing arms for one segment of one experiment, and remembering the choices until Redis has them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from worker.bandit.choice import Rules, choose, choose_each
from worker.bandit.evidence import Evidence, Floats, Ints
from worker.bandit.pending import settle
from worker.bandit.policies import build_policy
from worker.serving.experiment import KEEP_SECONDS, Experiment
from worker.store.selections import Selected

_SMALLEST_BLOCK, _LARGEST_BLOCK = 4, 1024
_UNIFORM = Rules(build_policy("epsilon-greedy", {"epsilon": 1.0}))
Pick = tuple[str, float | None]  # an arm and its propensity


def _picks(names: list[str], arms: Ints, chances: Floats | None) -> list[Pick]:
    propensities = repeat(None) if chances is None else chances.tolist()
    return list(zip(map(names.__getitem__, arms.tolist()), propensities, strict=False))


class _View(NamedTuple):
    """What the snapshot said when choosing began, by arm."""

    names: list[str]
    evidence: Evidence
    # The mark of the pending pulls, the impressions, and how many pending pulls those have settled.
    seen: Floats
    made_at: float


@dataclass
class Office:
    """What the desks of one shard share."""

    clock: Callable[[], float]
    rng: Generator
    # Serving processes at work. Each supposes that the others have chosen as it has.
    processes: int = 1
    # The desks that hold a view, or selections that have not been read back yet.
    busy: set["Desk"] = field(default_factory=set)


class Desk:
    def __init__(self, experiment: Experiment, segment: str, office: Office) -> None:
        self.experiment, self.segment = experiment, segment
        self._office, self._rng = office, office.rng
        self._view: _View | None = None
        self._is_current = False
        self._step = 1.0
        # Choices among the declared arms, drawn ahead. The next is the last.
        self.block: list[Pick] = []
        self._planned: Ints = np.zeros(0, np.intp)
        self._block_size = _SMALLEST_BLOCK
        # This process's selections that the snapshot does not show yet. The first are by the view's arms.
        self._fresh: Floats = np.zeros(0)
        self._unflushed: Counter[str] = Counter()
        self._flushed: Counter[str] = Counter()
        self._seen: dict[str, list[float]] = {}  # the unflushed arms' rows of a view that was dropped

    def tidy(self, is_read_back: bool) -> None:
        """After each refresh. `is_read_back`: the snapshot now shows all that was flushed."""
        if is_read_back:
            self._flushed.clear()
        if not self._view or abs(self._office.clock() - self._view.made_at) > KEEP_SECONDS:
            self.drop_view()
            if not self._unflushed and not self._flushed:
                self._office.busy.discard(self)

    def drop_view(self) -> None:
        """Frees all that grows with the number of arms. The next choice makes a new view."""
        self.outdate()
        self._seen = {arm: self._seen_of(arm) for arm in self._unflushed}
        self._view, self._fresh = None, np.zeros(0)

    def outdate(self) -> None:
        """The snapshot has changed: what was drawn ahead is void."""
        if self._is_current:
            self._gather()
            self._block_size = max(self._block_size // 2 if self.block else self._block_size, _SMALLEST_BLOCK)
            self.block.clear()
            self._planned, self._is_current = self._planned[:0], False

    def refill(self) -> None:
        """Draws the next block, once the last is used up."""
        if self._is_current:
            self._block_size = min(self._block_size * 2, _LARGEST_BLOCK)
        candidates = self.experiment.candidates
        names, evidence = self._look()
        columns, chances = choose(
            self.experiment.rules, evidence.take(candidates), self._block_size, self._rng, self._step
        )
        self._planned = candidates[columns]
        self.block[:] = _picks(names, self._planned, chances if chances is None else chances[columns])[::-1]

    def choose_each(self, candidates: Ints, is_held_out: bool, k: int) -> list[Pick]:
        """`k` picks for each row of candidates, flat. The holdout chooses uniformly."""
        names, evidence = self._look()
        rules = _UNIFORM if is_held_out else self.experiment.rules
        arms, chances = choose_each(rules, evidence, candidates, self._rng, k, self._step)
        np.add.at(self._fresh, arms.ravel(), 1.0)
        return _picks(names, arms.ravel(), chances if chances is None else chances.ravel())

    def _look(self) -> tuple[list[str], Evidence]:
        """The evidence, with every selection so far among its pending pulls."""
        if self._view and self._is_current and len(self._fresh) == len(self.experiment.tally.arms):
            self._note_served()
        else:
            self.outdate()
            self._step = float(self._office.processes)
            self._view = self._make_view(self._office.clock())
            self._fresh, self._is_current = np.zeros(len(self._view.seen)), True
            self._office.busy.add(self)
        evidence = self._view.evidence
        return self._view.names, evidence.with_pending(evidence.pending + self._step * self._fresh)

    def _make_view(self, now: float) -> _View:
        tally = self.experiment.tally
        cells = tally.in_segment(self.segment)
        impressions = tally.by_arm(tally.totals[:, :1], cells if self.segment else slice(None))[:, 0]
        _, outstanding, mark, written = tally.by_arm(tally.selections, cells).T
        # Fewer impressions than the mark: a cut or a rebuild has taken some, and the mark means nothing.
        pending = settle(outstanding, mark, impressions, now - written) * (impressions >= mark)
        seen = np.column_stack([mark, impressions, outstanding - pending])
        for arm, selections in (self._unflushed + self._flushed).items():
            if arm in tally.arms:
                pending[tally.arms[arm]] += self._step * selections
        return _View(
            tally.arms.listed, self.experiment.evidence(self.segment).with_pending(pending), seen, now
        )

    def _note_served(self) -> None:
        if served := len(self._planned) - len(self.block):
            np.add.at(self._fresh, self._planned[:served], 1.0)
            self._planned = self._planned[served:]

    def _gather(self) -> None:
        """Moves the fresh selections to the unflushed ones, which go by name and so outlive the view."""
        self._note_served()
        if self._view and len(arms := np.flatnonzero(self._fresh)):
            for arm, selections in zip(arms.tolist(), self._fresh[arms].tolist(), strict=True):
                self._unflushed[self._view.names[arm]] += int(selections)
            self._view.evidence.pending[arms] += self._step * self._fresh[arms]
            self._fresh[arms] = 0

    def take_unflushed(self) -> list[Selected]:
        """They count as pending here until the snapshot shows them."""
        self._gather()
        selected = [
            Selected(self.experiment.name, self.segment, arm, selections, *self._seen_of(arm))
            for arm, selections in self._unflushed.items()
        ]
        self._flushed += self._unflushed
        self._unflushed, self._seen = Counter(), {}
        return selected

    def _seen_of(self, arm: str) -> list[float]:
        view, arms = self._view, self.experiment.tally.arms
        if view and view.names is arms.listed and arms.get(arm, len(view.seen)) < len(view.seen):
            return list(view.seen[arms[arm]].tolist())
        return self._seen.get(arm, [-1.0, 0.0, 0.0])
