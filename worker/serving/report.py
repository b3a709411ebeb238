"""An experiment's figures, for the API, `stats` and the metrics alike."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from worker.bandit.choice import upper_bounds
from worker.bandit.evidence import Bools, Ints
from worker.bandit.groups import sums_by
from worker.bandit.intervals import mean_intervals, moments
from worker.bandit.lift import Group, estimate_lift
from worker.bandit.regret import estimate_regret
from worker.bandit.verdict import judge, winner_of
from worker.schema.definitions import Record
from worker.schema.reports import ArmStats, Described, GroupStats, Interval, Lift, Report, Summary, Verdict
from worker.serving.estimator import Estimator
from worker.serving.experiment import DEFAULTS, Experiment


def _said(name: str, record: Record) -> dict[str, Any]:
    return msgspec.structs.asdict(record.definition or DEFAULTS) | {
        "name": name,
        "declared": record.definition is not None,
        "arms": list(record.arms),
        "paused": sorted(record.paused),
    }


def describe(name: str, record: Record) -> Described:
    return Described(**_said(name, record))


def summarise(experiment: Experiment) -> Summary:
    impressions, rewards, _ = experiment.tally.totals.sum(0).tolist()
    return Summary(
        **_said(experiment.name, experiment.record), impressions=int(impressions), reward_sum=rewards
    )


class Figures:
    """A copy of what a report needs, so that the work on it can leave the event loop.

    Each figure is worked out when it is first asked for: a scrape that leaves arms out need not pay for them.
    """

    def __init__(self, experiment: Experiment, segment: str = "") -> None:
        tally = experiment.tally
        self.name, self._record, self._policy = experiment.name, experiment.record, experiment.rules.policy
        self._segment, self._segments = segment, tally.segments.listed[1:]
        declared = np.array(list(map(tally.arms.add, self._record.arms)), np.intp)
        cells = tally.in_segment(segment) if segment else slice(None)
        counts = tally.by_arm(np.column_stack([tally.totals, tally.selections[:, 0]]), cells)
        is_other = np.asarray(counts.any(1))
        is_other[declared] = False
        others = sorted(np.flatnonzero(is_other).tolist(), key=tally.arms.listed.__getitem__)
        # The declared arms come first. These are their places in the tally.
        self.places = np.concatenate([declared, np.array(others, np.intp)])
        self.arms = [*self._record.arms, *map(tally.arms.listed.__getitem__, others)]
        self.declared = len(declared)
        self._counts = counts.T.take(self.places, 1)  # impressions, reward sum, sum of squares, selections
        self._groups = sums_by(tally.is_holdout[cells], tally.totals[cells], 2)  # the bandit's; the holdout's
        self._evidence = Estimator(tally, self._record, experiment.clock).evidence(segment).take(self.places)

    @cached_property
    def _is_paused(self) -> Bools:
        paused = self._record.paused
        return np.array([arm in paused for arm in self.arms], bool)

    @cached_property
    def _running(self) -> Ints:
        """Not a paused arm, nor one that only a request has named: those would block a verdict for ever."""
        is_known = self._counts[0] > 0
        is_known[: self.declared] = True
        return np.flatnonzero(is_known & ~self._is_paused)

    @cached_property
    def by_arm(self) -> dict[str, list[Any]]:
        """A list in the order of `arms` for each field of `ArmStats`."""
        impressions, rewards, squares, selections = self._counts
        low, high = reward_range = self._record.reward_range
        running, chances = self._running, np.zeros(len(self.arms))
        chances[running] = judge(
            impressions[running], rewards[running], squares[running], reward_range
        ).chances
        lower, upper = mean_intervals(impressions, rewards, squares, reward_range)
        bounds = upper_bounds(self._policy, self._evidence, reward_range).tolist() if self.arms else []
        return {
            "impressions": impressions.astype(np.int64).tolist(),
            "reward_sum": rewards.tolist(),
            "mean": np.clip(rewards / np.where(impressions > 0, impressions, np.inf), low, high).tolist(),
            "selections": selections.astype(np.int64).tolist(),
            "lower": lower.tolist(),
            "upper": upper.tolist(),
            "bound": [bound if bound < np.inf else None for bound in bounds],
            "chance_best": chances.tolist(),
            "paused": self._is_paused.tolist(),
        }

    @cached_property
    def winner(self) -> str | None:
        impressions, rewards, squares, _ = self._counts.take(self._running, 1)
        winner = winner_of(moments(impressions, rewards, squares, self._record.reward_range))
        return None if winner is None else self.arms[int(self._running[winner])]

    @cached_property
    def regret(self) -> Interval:
        impressions, rewards, squares, _ = self._counts
        return Interval(*estimate_regret(impressions, rewards, squares, self._record.reward_range))

    def report(self) -> Report:
        columns = [self.by_arm[field] for field in ArmStats.__struct_fields__]
        return Report(
            **_said(self.name, self._record),
            impressions=int(self._counts[0].sum()),
            reward_sum=float(self._counts[1].sum()),
            segment=self._segment or None,
            segments=sorted(self._segments),
            cuts=list(self._record.cuts),
            stats=dict(zip(self.arms, map(ArmStats, *columns), strict=True)),
            regret=self.regret,
            verdict=Verdict(self.winner),
            lift=self.lift,
        )

    @cached_property
    def lift(self) -> Lift | None:
        bandit, holdout = (Group(*totals) for totals in self._groups.tolist())
        if not (lift := estimate_lift(bandit, holdout, self._record.reward_range)):
            return None
        return Lift(
            *lift.absolute,
            relative=Interval(*lift.relative) if lift.relative else None,
            extra_reward=Interval(*lift.extra_reward),
            bandit=GroupStats(int(bandit.impressions), bandit.reward_sum),
            holdout=GroupStats(int(holdout.impressions), holdout.reward_sum),
        )
