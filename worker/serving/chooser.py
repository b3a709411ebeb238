"""Choosing arms for one segment of one experiment, and remembering the choices until Redis has them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from worker.bandit.choice import Rules, choose, choose_each
from worker.bandit.evidence import Evidence, Floats, Ints
from worker.bandit.pending import settle
from worker.bandit.policies import build_policy
from worker.schema.batch import Numbering
from worker.serving.estimator import KEEP_SECONDS
from worker.serving.experiment import Experiment
from worker.store.selections import Selected

_SMALLEST_BLOCK, _LARGEST_BLOCK = 4, 1024
# Up to this many picks, a block costs little more than the smallest: numpy's cost is mostly fixed.
_CHEAP_BLOCK = 64
_UNUSED_SECONDS = 30.0  # after which a view is freed, though it still holds
_NOT_SEEN = (-1.0, 0.0, 0.0)
_UNIFORM = Rules(build_policy("epsilon-greedy", {"epsilon": 1.0}))
Pick = tuple[str, float | None]  # an arm and its propensity


class _View(NamedTuple):
    """What the snapshot said when choosing began, by arm. Each choice adds to its pending pulls."""

    arms: Numbering
    evidence: Evidence
    # The mark of the pending pulls, the impressions, and how many pending pulls those have settled.
    seen: Floats
    step: int  # the pending pulls that one choice adds
    made_at: float
    news: int  # the experiment's, then
    ages: bool  # the passing of time alone changes it

    def names(self, places: Ints) -> list[str]:
        return list(map(self.arms.listed.__getitem__, places.tolist()))


@dataclass
class ChooserContext:
    """What the choosers of one shard share."""

    clock: Callable[[], float]
    rng: Generator
    # Serving processes at work. Each supposes that the others have chosen as it has.
    processes: int = 1
    # The choosers that hold a view, or selections that have not been read back yet.
    busy: set["SegmentChooser"] = field(default_factory=set)


class SegmentChooser:
    """A process may flush thousands of these ten times a second, so only choosing calls numpy."""

    def __init__(self, experiment: Experiment, segment: str, context: ChooserContext) -> None:
        self.experiment, self.segment = experiment, segment
        self._context, self._purge = context, experiment.record.purge
        self._view: _View | None = None
        self._is_current, self._used_at = False, 0.0
        # Choices among the declared arms, drawn ahead. The next is the last.
        self.block: list[str] = []
        self.propensities: dict[str, float] = {}  # of the block's arms, under a policy that has them
        self._block_size = _SMALLEST_BLOCK
        # The block's arms, and those that have left it since: as places until they are among the view's
        # pending pulls, and as names until they are among the unflushed selections.
        self._drawn_places: Ints = np.zeros(0, np.intp)
        self._drawn_names: list[str] = []
        # This process's selections that the snapshot does not show yet. They go by name, to outlive the view.
        self._unflushed: Counter[str] = Counter()
        self._flushed: list[Selected] = []
        self._seen: dict[str, Sequence[float]] = {}  # the unflushed arms' rows of a view that was dropped

    def after_refresh(self, now: float, is_read_back: bool) -> None:
        """`is_read_back`: the snapshot now shows all that was flushed."""
        if self._flushed and is_read_back:
            self._flushed, self._used_at = [], now
        if view := self._view:
            if abs(now - view.made_at) <= KEEP_SECONDS:
                return
            if (
                self._is_current
                and not view.ages
                and (view.news, view.step) == (self.experiment.news, self._context.processes)
                and abs(now - self._used_at) < _UNUSED_SECONDS
            ):
                return
            self.drop_view()
        if not self._unflushed and not self._flushed:
            self._context.busy.discard(self)

    @property
    def has_view(self) -> bool:
        return self._view is not None

    def drop_view(self) -> None:
        """Frees all that grows with the number of arms. The next choice makes a new view."""
        self.outdate()
        self._seen = {arm: self._seen_of(arm) for arm in self._unflushed}
        self._view = None

    def outdate(self) -> None:
        """The snapshot has changed: what was drawn ahead is void."""
        if self._is_current:
            self._count_served()
            if self.block:
                self._block_size = max(self._block_size // 2, _SMALLEST_BLOCK)
            self.block.clear()
            self._drawn_places, self._drawn_names, self._is_current = self._drawn_places[:0], [], False

    def refill(self) -> None:
        """Draws the next block, once the last is used up."""
        if self._is_current:
            self._block_size = min(self._block_size * 2, _LARGEST_BLOCK)
        view, candidates = self._current_view(), self.experiment.candidates
        evidence = view.evidence.take(candidates)
        # A young experiment is planned a few picks at a time, so for it no large block is cheap.
        cheap = min(_CHEAP_BLOCK, int(evidence.impressions.sum() / view.step / 4))
        self._block_size = max(self._block_size, cheap)
        columns, chances = choose(
            self.experiment.rules, evidence, self._block_size, self._context.rng, view.step
        )
        self._count_served()
        columns = columns[::-1]
        self._drawn_places = candidates[columns]
        self._drawn_names = view.names(self._drawn_places)
        self.block = self._drawn_names.copy()
        self.propensities = (
            {} if chances is None else dict(zip(self.block, chances[columns].tolist(), strict=True))
        )

    def choose_each(self, candidates: Ints, is_held_out: bool, k: int) -> list[Pick]:
        """`k` picks for each row of candidates, flat. The holdout chooses uniformly."""
        view, rules = self._current_view(), _UNIFORM if is_held_out else self.experiment.rules
        places, chances = choose_each(rules, view.evidence, candidates, self._context.rng, k, view.step)
        np.add.at(view.evidence.pending, places.ravel(), float(view.step))
        self._unflushed.update(names := view.names(places.ravel()))
        return list(zip(names, repeat(None) if chances is None else chances.ravel().tolist(), strict=False))

    def take_unflushed(self) -> list[Selected]:
        """They count as pending here until the snapshot shows them."""
        self._count_served()
        if not self._unflushed:
            return []
        name, segment, purge = self.experiment.name, self.segment, self._purge
        selected = [
            Selected((name, arm, segment, ""), purge, selections, self._seen_of(arm))
            for arm, selections in self._unflushed.items()
        ]
        self._flushed += selected
        self._unflushed.clear()
        self._seen.clear()
        return selected

    def _current_view(self) -> _View:
        """With every selection so far among its pending pulls."""
        view, left = self._view, len(self.block)
        if not view or not self._is_current or len(view.seen) != len(self.experiment.arms):
            self.outdate()
            view = self._view = self._make_view(self._context.clock())
            self._is_current, self._used_at = True, view.made_at
            self._context.busy.add(self)
        elif len(self._drawn_places) > left:
            np.add.at(view.evidence.pending, self._drawn_places[left:], float(view.step))
            self._drawn_places = self._drawn_places[:left]
        return view

    def _make_view(self, now: float) -> _View:
        estimator, step = self.experiment.estimator, self._context.processes
        tally, evidence = estimator.tally, estimator.evidence(self.segment)
        cells = tally.in_segment(self.segment)
        impressions = tally.by_arm(tally.totals[:, :1], cells if self.segment else slice(None))[:, 0]
        outstanding, mark, written = tally.by_arm(tally.selections[:, 1:], cells).T
        # Fewer impressions than the mark: a cut or a rebuild has taken some, and the mark means nothing.
        pending = settle(outstanding, mark, impressions, now - written) * (impressions >= mark)
        seen = np.array([mark, impressions, outstanding - pending]).T
        ages = estimator.ages or bool(pending @ (impressions > mark))
        for arm, selections in [
            *self._unflushed.items(),
            *((s.cell[1], s.selections) for s in self._flushed),
        ]:
            if arm in tally.arms:
                pending[tally.arms[arm]] += step * selections
        return _View(tally.arms, evidence.with_pending(pending), seen, step, now, self.experiment.news, ages)

    def _count_served(self) -> None:
        if len(self._drawn_names) > (left := len(self.block)):
            self._unflushed.update(self._drawn_names[left:])
            del self._drawn_names[left:]

    def _seen_of(self, arm: str) -> Sequence[float]:
        if (view := self._view) and (place := view.arms.get(arm)) is not None and place < len(view.seen):
            row: list[float] = view.seen[place].tolist()
            return row
        return self._seen.get(arm, _NOT_SEEN)
