"""What other policies would have earned an impression, judged from a log of selections."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from worker.bandit.evidence import Floats, RewardRange
from worker.bandit.intervals import Interval, mean_interval
from worker.bandit.policies import Policy, parse_policy
from worker.errors import UserError
from worker.lab.evaluate_log import MOST_ARMS, Log, Rows, read_log
from worker.lab.evaluate_replay import replay
from worker.lab.spelling import check_spelling

# A replay makes about this many updates at most, unless it is given a batch size.
_UPDATES = 5000
_MORE_EXPLORATION = "Judge on a holdout with --holdout-only, or on a longer log that explores more."


@dataclass(frozen=True)
class Estimate:
    policy: str
    ips: float
    ips_lower: float
    ips_upper: float
    snips: float
    lower: float
    upper: float
    effective_rows: float
    method: str = "weighting"
    batch: int | None = None


@dataclass(frozen=True)
class Evaluation:
    rows: int
    arms: int
    logged_mean: float
    policies: list[Estimate]
    warnings: list[str]


class _Summary:
    """All that a fixed policy's estimate needs, in memory that does not grow with the log."""

    def __init__(self) -> None:
        self.arms: dict[str, int] = {}
        self.rows = 0
        # sums[i, j, arm] is Σ reward^j / propensity^i, and least[arm] the least propensity.
        self.sums = np.zeros((3, 3, MOST_ARMS))
        self.least = np.ones(MOST_ARMS)
        self._low = self._high = 0.0

    def add(self, rows: Rows) -> None:
        self.rows += len(rows.arm)
        for i, j in np.ndindex(3, 3):
            self.sums[i, j] += np.bincount(rows.arm, rows.reward**j / rows.propensity**i, MOST_ARMS)
        np.minimum.at(self.least, rows.arm, rows.propensity)
        self._low, self._high = min(self._low, rows.reward.min()), max(self._high, rows.reward.max())

    @property
    def reward_range(self) -> RewardRange:
        return float(self._low), float(self._high if self._high > self._low else 1)


def evaluate(log: Log, policies: Sequence[str], batch: int | None = None, seed: int = 0) -> Evaluation:
    """A policy is `uniform`, `arm:NAME`, or one that learns, as `parse_policy` reads it."""
    learners = {name: _learner(name) for name in policies if name != "uniform" and name[:4] != "arm:"}
    summary, estimates = _Summary(), []
    # A replay needs the least propensity before it starts, and a pipe cannot be read twice.
    with tempfile.TemporaryFile() as spool:
        for rows in read_log(log, summary.arms):
            summary.add(rows)
            for column in rows if learners else ():
                np.save(spool, column)
        warnings = check_spelling(summary.arms, "arms")
        for name in policies:
            shares = _shares(name, summary)
            warnings += _check_support(name, shares, summary)
            if name in learners:
                estimates.append(_replayed(name, learners[name], summary, spool, batch, seed))
            else:
                estimates.append(_weighted(name, shares, summary))
    mean = float(summary.sums[0, 1].sum() / summary.rows)
    return Evaluation(summary.rows, len(summary.arms), mean, estimates, warnings)


def _learner(name: str) -> Policy:
    try:
        return parse_policy(name)
    except ValueError as error:
        raise UserError(f"--policy {name!r}: {error}. The fixed policies are uniform and arm:NAME.") from None


def _shares(name: str, summary: _Summary) -> Floats:
    """Each arm's share under a fixed policy. One that learns may ask for any arm, as uniform does."""
    shares = np.zeros(MOST_ARMS)
    if not name.startswith("arm:"):
        shares[: len(summary.arms)] = 1 / len(summary.arms)
    elif (arm := name.removeprefix("arm:").strip()) in summary.arms:
        shares[summary.arms[arm]] = 1
    else:
        shown = ", ".join(map(repr, sorted(summary.arms)[:20])) + (", ..." if len(summary.arms) > 20 else "")
        raise UserError(f"The log cannot judge {name!r}: it never shows {arm!r}. Its arms are {shown}.")
    return shares


def _check_support(name: str, shares: Floats, summary: _Summary) -> list[str]:
    """The weights average 1 if the propensities are true and the policy's arms always had a chance."""
    if len(summary.arms) > 1 and summary.least.min() == 1:
        raise UserError(
            f"The log cannot judge {name!r}: every propensity is 1, so it says nothing of the arms that "
            f"were not chosen. {_MORE_EXPLORATION}"
        )
    mean = shares @ summary.sums[1, 0] / summary.rows
    variance = shares**2 @ summary.sums[2, 0] / summary.rows - mean**2
    unexplained = abs(mean - 1) - 4 * math.sqrt(max(variance, 1) / summary.rows)
    finding = (
        f"its weights average {mean:.2f}, not 1. Either the propensities are wrong, or an arm had next to no "
        "chance in some rows: it was added late, paused, not a candidate, or given up on."
    )
    if unexplained > 0.2:
        raise UserError(
            f"The log cannot judge {name!r}: {finding} Keep a period in which the arms stayed the same, "
            "or judge on a holdout with --holdout-only."
        )
    return [f"Doubt the figures for {name!r}: {finding}"] if unexplained > 0 else []


def _weighted(name: str, shares: Floats, summary: _Summary) -> Estimate:
    """A row's weight is the policy's chance of its arm over the propensity."""
    weight, reward, square = summary.sums[1] @ shares
    weight2, reward2, square2 = summary.sums[2] @ shares**2
    effective = weight**2 / weight2
    if effective < min(10, summary.rows / 100):
        raise UserError(
            f"The log cannot judge {name!r}: for that policy its {summary.rows:,} rows are worth only "
            f"{effective:.0f}. {_MORE_EXPLORATION}"
        )
    snips = reward / weight
    # The usual standard error is far too small while the heavy rows happen to have no click. So it may
    # lower the effective count, but never raise it.
    error2 = (square2 - 2 * snips * reward2 + snips**2 * weight2) / weight**2
    variance = square / weight - snips**2
    count = min(effective, variance / error2) if min(error2, variance) > 0 else effective
    value = _mean(count, count * snips, count * square / weight, summary)
    ips = _mean(summary.rows, reward, square2, summary, heaviest=(shares / summary.least).max())
    # IPS is SNIPS times the mean weight, so it is no surer than that.
    lower, upper = (float(end * weight / summary.rows) for end in value[1:])
    return Estimate(
        name, ips.estimate, min(ips.lower, lower), max(ips.upper, upper), *value, float(effective)
    )


def _replayed(
    name: str, policy: Policy, summary: _Summary, spool: IO[bytes], batch: int | None, seed: int
) -> Estimate:
    least, arms = float(summary.least.min()), len(summary.arms)
    batch = batch or math.ceil(summary.rows * least / _UPDATES)
    rng = np.random.default_rng(seed)
    totals = replay(policy, _spooled(spool), arms, least, summary.reward_range, batch, rng)
    rounds, reward, square = totals.sum(axis=1).tolist()
    if min(rounds, summary.rows * least) <= arms:
        raise UserError(
            f"The log cannot judge {name!r}: a fair replay keeps a row with the least propensity's chance "
            f"({least:.3g}), and {rounds:.0f} rounds cannot teach a policy about {arms} arms. "
            + _MORE_EXPLORATION
        )
    return Estimate(
        name,
        *_mean(summary.rows, reward / least, square / least**2, summary, heaviest=1 / least),
        *_mean(rounds, reward, square, summary),
        effective_rows=rounds,
        method="replay",
        batch=batch,
    )


def _mean(count: float, total: float, square: float, summary: _Summary, heaviest: float = 1) -> Interval:
    low, high = summary.reward_range
    return mean_interval(count, total, square, (low * heaviest, high * heaviest))


def _spooled(spool: IO[bytes]) -> Iterator[Rows]:
    end = spool.seek(0, 2)
    spool.seek(0)
    while spool.tell() < end:
        yield Rows(*(np.load(spool) for _ in Rows._fields))
