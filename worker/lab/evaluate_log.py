"""Reads a log of selections: the arm shown, its reward, and the chance with which it was chosen."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Floats
from worker.errors import UserError
from worker.lab.tables import Chunk, read_table

MOST_ARMS = 10_000
_NO_PROPENSITY = (
    "A log can judge other policies only with the chance that each arm had of being chosen. UCB1 and the "
    "other index policies have none, except in a holdout: judge on those rows alone with --holdout-only"
)


@dataclass(frozen=True)
class Log:
    path: Path
    arm_column: str = "arm"
    reward_column: str = "reward"
    propensity_column: str = "propensity"
    experiment: str | None = None
    holdout_only: bool = False


class Rows(NamedTuple):
    arm: NDArray[np.intp]
    reward: Floats
    propensity: Floats


def read_log(log: Log, arms: dict[str, int]) -> Iterator[Rows]:
    """Adds each arm to `arms` as it is met, with the number that stands for it in the rows."""
    for chunk in _chosen_rows(log):
        if log.propensity_column not in chunk.columns:
            raise UserError(
                f"{log.path} has no column {log.propensity_column!r}. If it has another name, give "
                f"--propensity-column. {_NO_PROPENSITY}."
            )
        propensity = chunk.numbers(log.propensity_column, missing=np.nan)
        chunk.require(~np.isnan(propensity), log.propensity_column, f"gives no propensity. {_NO_PROPENSITY}")
        chunk.require(
            (propensity >= 1e-30) & (propensity <= 1),
            log.propensity_column,
            "is not a chance. A propensity is above 0 and at most 1",
        )
        reward = chunk.numbers(log.reward_column, missing=np.nan)
        chunk.require(~np.isnan(reward), log.reward_column, "gives no reward. Write 0 where there was none")
        chunk.require(abs(reward) <= 1e30, log.reward_column, "is too large for a reward. Delete the row")
        names = chunk.names(log.arm_column)
        for name in dict.fromkeys(names):
            arms.setdefault(name, len(arms))
        if len(arms) > MOST_ARMS:
            raise UserError(
                f"{log.path}: column {log.arm_column!r} holds more than {MOST_ARMS:,} arms. "
                "Name the right column with --arm-column."
            )
        yield Rows(np.fromiter(map(arms.__getitem__, names), np.intp, len(names)), reward, propensity)
    if not arms:
        wanted = " and ".join(f"{column} {value!r}" for column, value in _filters(log).items())
        raise UserError(f"{log.path} has no row with {wanted}.")


def _filters(log: Log) -> dict[str, str]:
    filters = {"experiment": log.experiment, "group": "holdout" if log.holdout_only else None}
    return {column: value for column, value in filters.items() if value}


def _chosen_rows(log: Log) -> Iterator[Chunk]:
    filters, experiment = _filters(log), log.experiment
    for chunk in read_table(
        log.path,
        [log.arm_column, log.reward_column, *filters],
        optional=[log.propensity_column, *{"experiment"} - filters.keys()],
        hint="Name your columns with --arm-column, --reward-column and --propensity-column."
        + "".join(f" To choose rows, the log needs the column {column!r}." for column in filters),
    ):
        for column, value in filters.items():
            chunk = chunk.where(column, value)
        if not chunk:
            continue
        if "experiment" in chunk.columns:
            names = chunk.names("experiment")
            experiment = experiment or names[0]
            chunk.require(
                np.fromiter(map(experiment.__eq__, names), bool, len(names)),
                "experiment",
                f"follows rows of {experiment!r}. Choose one experiment with --experiment",
            )
        yield chunk
