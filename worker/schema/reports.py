"""What the API and `stats` say of an experiment."""

from typing import Any

from msgspec import Struct


class Interval(Struct):
    """An estimate with its 95% interval."""

    estimate: float
    lower: float
    upper: float


class ArmStats(Struct):
    impressions: int
    reward_sum: float
    mean: float
    selections: int
    lower: float
    upper: float
    bound: float | None
    chance_best: float
    paused: bool


class Verdict(Struct):
    winner: str | None


class GroupStats(Struct):
    impressions: int
    reward_sum: float


class Lift(Struct):
    """The bandit's mean reward less the holdout's."""

    estimate: float
    lower: float
    upper: float
    relative: Interval | None
    extra_reward: Interval
    bandit: GroupStats
    holdout: GroupStats


class Described(Struct):
    """An experiment's definition; the defaults if it is not declared."""

    name: str
    declared: bool
    arms: list[str]
    paused: list[str]
    policy: str | dict[str, Any]
    reward_range: tuple[float, ...]
    holdout: float
    min_share: float
    max_share: float
    half_life: str | float | None


class Summary(Described):
    impressions: int
    reward_sum: float


class Report(Summary):
    segment: str | None
    segments: list[str]
    cuts: list[tuple[int, ...]]
    stats: dict[str, ArmStats]
    regret: Interval
    verdict: Verdict
    lift: Lift | None
