"""The two kinds of policy. A policy is a frozen dataclass whose fields are its parameters."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from worker.bandit.evidence import Bools, Evidence, Floats, Ints

# The share of selections in which one candidate's pending pulls are overlooked, so that an arm which was
# not being shown can come back.
SECOND_CHANCE = 0.05


class IndexPolicy(ABC):
    """Chooses the arm with the largest index."""

    name: ClassVar[str]

    @abstractmethod
    def index(self, evidence: Evidence, pulls: Floats, total: Floats) -> Floats:
        """Each arm's index, on the scale of its mean, were it pulled `pulls` > 0 times of `total` >= 1.

        It must not rise with `pulls`, which may have more leading axes than the evidence.
        """


class RandomPolicy(ABC):
    """Draws an arm at random, with known chances."""

    name: ClassVar[str]

    @abstractmethod
    def chances(self, evidence: Evidence, allowed: Bools) -> Floats:
        """Each arm's chance: 0 unless `allowed`, and 1 in all. Every row allows at least one arm."""

    def draw(self, evidence: Evidence, rng: np.random.Generator) -> Ints:
        """One arm for each row, for a caller that does not need the chances."""
        return sample(self.chances(evidence, np.ones(evidence.mean.shape, dtype=bool)), 1, rng)[..., 0]


Policy = IndexPolicy | RandomPolicy


def sample(chances: Floats, count: int, rng: np.random.Generator) -> Ints:
    """`count` independent draws from each row of `chances`."""
    edges = chances.cumsum(-1)
    points = rng.random((*chances.shape[:-1], count)) * edges[..., -1:]
    arms: Ints
    if chances.ndim == 1:
        arms = edges.searchsorted(points, side="right")
    else:
        arms = (edges[..., None, :] > points[..., None]).argmax(-1)
    return arms


def require_number(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
