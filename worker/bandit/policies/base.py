"""The two kinds of policy. A policy is a frozen dataclass whose fields are its parameters."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from worker.bandit.evidence import TINY, Bools, Evidence, Floats, Ints

# The share of selections in which one candidate's pending pulls are overlooked, so that an arm which was
# not being shown can come back.
SECOND_CHANCE = 0.05


class Field(NamedTuple):
    """The candidates taken together."""

    pulls: Floats | float  # t, at least 1
    arms: Floats | int


class IndexPolicy(ABC):
    """Chooses the arm with the largest index."""

    name: ClassVar[str]

    @abstractmethod
    def index(self, evidence: Evidence, pulls: Floats, field: Field) -> Floats:
        """Each arm's index, were it pulled `pulls` > 0 times.

        It must not rise with `pulls`, which may have more leading axes than the evidence.
        """

    def as_mean(self, index: Floats) -> Floats:
        """The index on the scale of the arms' means, to show to people."""
        return index

    def index_or_inf(self, evidence: Evidence, pulls: Floats, field: Field) -> Floats:
        """The index, and infinity where there are no pulls: untried arms go first."""
        if np.count_nonzero(pulls) == pulls.size:
            return self.index(evidence, pulls, field)
        return np.where(pulls > 0, self.index(evidence, np.maximum(pulls, TINY), field), np.inf)

    def best(self, evidence: Evidence, pulls: Floats, field: Field, rng: np.random.Generator) -> Ints:
        """The arm with the largest index in each row."""
        arms = rng.random((pulls.shape[-1],)).argsort()  # so that ties fall at random
        return np.asarray(arms[self.index_or_inf(evidence, pulls, field).take(arms, -1).argmax(-1)])

    def priority(self, evidence: Evidence, pulls: Floats, field: Field, more: Floats | float = 0.0) -> Floats:
        """The index after `more` pulls, but finite, and among equal indexes higher for fewer `more`."""
        return np.minimum(self.index_or_inf(evidence, pulls + more, field), 1e3) - 1e-12 * more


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
    if chances.ndim == 1:
        return np.asarray(edges.searchsorted(points, side="right"))
    return np.asarray((edges[..., None, :] > points[..., None]).argmax(-1))


def require_number(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
