"""An experiment's figures, for the API, `stats` and the metrics alike."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from worker.bandit.choice import upper_bounds
from worker.bandit.evidence import Evidence, Floats
from worker.bandit.intervals import mean_intervals
from worker.bandit.lift import Group, estimate_lift
from worker.bandit.policies import Policy
from worker.bandit.regret import estimate_regret
from worker.bandit.verdict import judge
from worker.schema.definitions import Record
from worker.schema.reports import ArmStats, Described, GroupStats, Interval, Lift, Report, Summary, Verdict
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


class Figures(NamedTuple):
    """A copy of what a report needs, so that the work on it can leave the event loop."""

    name: str
    record: Record
    policy: Policy
    segment: str
    segments: list[str]
    arms: list[str]
    counts: Floats  # by arm: impressions, reward sum, sum of squares, selections
    groups: Floats  # the bandit's totals, and the holdout's
    evidence: Evidence

    @classmethod
    def of(cls, experiment: Experiment, segment: str = "") -> "Figures":
        tally, record = experiment.tally, experiment.record
        cells = tally.in_segment(segment) if segment else np.arange(len(tally.numbers))
        counts = tally.by_arm(np.column_stack([tally.totals, tally.selections[:, 0]]), cells)
        declared = [tally.arms[arm] for arm in record.arms]
        others = set(np.flatnonzero(counts.any(1)).tolist()).difference(declared)
        shown = np.array(declared + sorted(others, key=tally.arms.listed.__getitem__), np.intp)
        totals, is_holdout = tally.totals[cells], tally.is_holdout[cells] > 0
        return cls(
            experiment.name,
            record,
            experiment.rules.policy,
            segment,
            tally.segments.listed[1:],
            [tally.arms.listed[arm] for arm in shown.tolist()],
            counts[shown],
            np.array([totals[~is_holdout].sum(0), totals[is_holdout].sum(0)]),
            experiment.evidence(segment).take(shown),
        )

    def report(self) -> Report:
        impressions, rewards, squares, selections = self.counts.T
        low, high = reward_range = self.record.reward_range
        record = (impressions, rewards, squares, reward_range)
        # These would block a verdict for ever: a paused arm, and one that only a request has named.
        is_known = (impressions > 0) | (np.arange(len(self.arms)) < len(self.record.arms))
        running = np.flatnonzero(
            is_known & np.array([arm not in self.record.paused for arm in self.arms], bool)
        )
        chances = np.zeros(len(self.arms))
        chances[running], winner = judge(
            impressions[running], rewards[running], squares[running], reward_range
        )
        bounds = upper_bounds(self.policy, self.evidence, reward_range).tolist() if self.arms else []
        columns = (
            impressions.astype(np.int64).tolist(),
            rewards.tolist(),
            np.clip(rewards / np.where(impressions > 0, impressions, np.inf), low, high).tolist(),
            selections.astype(np.int64).tolist(),
            *(ends.tolist() for ends in mean_intervals(*record)),
            [bound if bound < np.inf else None for bound in bounds],
            chances.tolist(),
            [arm in self.record.paused for arm in self.arms],
        )
        return Report(
            **_said(self.name, self.record),
            impressions=int(impressions.sum()),
            reward_sum=float(rewards.sum()),
            segment=self.segment or None,
            segments=sorted(self.segments),
            cuts=list(self.record.cuts),
            stats=dict(zip(self.arms, map(ArmStats, *columns), strict=True)),
            # Seeded alike everywhere, so that every process gives the same figures for the same counts.
            regret=Interval(*estimate_regret(*record, np.random.default_rng(0))),
            verdict=Verdict(None if winner is None else self.arms[running[winner]]),
            lift=self._lift(),
        )

    def _lift(self) -> Lift | None:
        bandit, holdout = (Group(*totals) for totals in self.groups.tolist())
        if not (lift := estimate_lift(bandit, holdout, self.record.reward_range)):
            return None
        return Lift(
            *lift.absolute,
            relative=Interval(*lift.relative) if lift.relative else None,
            extra_reward=Interval(*lift.extra_reward),
            bandit=GroupStats(int(bandit.impressions), bandit.reward_sum),
            holdout=GroupStats(int(holdout.impressions), holdout.reward_sum),
        )
