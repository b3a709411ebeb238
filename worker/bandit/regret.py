"""What exploring has cost: Σ impressions · (best mean - mean), with the true means unknown.

Putting in the observed means misleads: a new arm with one click in one impression would seem the best by
far, and equal arms would seem to differ. So the means are drawn from a hierarchical normal posterior, in
which the arms may well be all alike.
"""

import numpy as np
from numpy.typing import ArrayLike

from worker.bandit.evidence import Floats, RewardRange
from worker.bandit.intervals import Interval, moments

# The spread between arms, as a share of the overall mean: none with prior weight one half, else log-uniform.
_SPREADS = np.concatenate([[0], np.geomspace(0.01, 1, 30)])
_LOG_PRIOR = np.log([30] + [1] * 30)
_STEADYING_IMPRESSIONS = 100
_DRAWS = 1000
_MOST_MEANS_DRAWN = 1_000_000


def estimate_regret(
    impressions: ArrayLike,
    sums: ArrayLike,
    squares: ArrayLike,
    reward_range: RewardRange,
    rng: np.random.Generator,
) -> Interval:
    """The posterior median and 95% interval, in reward units. Arms never shown play no part."""
    arms = moments(impressions, sums, squares, reward_range)
    count, mean, variance, _ = (values[arms.impressions > 0] for values in arms)
    if len(count) < 2:
        return Interval(0.0, 0.0, 0.0)
    share = count / count.sum()
    overall = share @ mean
    offset = mean - overall
    total_variance = share @ (variance + offset**2)
    if total_variance < 1e-24:
        return Interval(0.0, 0.0, 0.0)

    own = count / (count + _STEADYING_IMPRESSIONS)
    steadied = own * variance + (1 - own) * (total_variance + own * offset**2)
    low, high = reward_range
    # Rewards of both signs can average 0 while the arms differ.
    scale = max(abs(overall + low / (high - low)), np.sqrt(share @ offset**2))
    means = _draw_means(offset, steadied / count, scale * _SPREADS, rng)
    regrets = np.sort(count @ (means.max(axis=0) - means)) * (high - low)
    return Interval(*(float(regrets[int(level * len(regrets))]) for level in (0.5, 0.025, 0.975)))


def _draw_means(observed: Floats, noise: Floats, spreads: Floats, rng: np.random.Generator) -> Floats:
    """Arms by draws. The arms' common centre has a flat prior."""
    weight = 1 / (noise[:, None] + spreads**2)
    precision = weight.sum(axis=0)
    centre = observed @ weight / precision
    misfit = (weight * (observed[:, None] - centre) ** 2 - np.log(weight)).sum(axis=0) + np.log(precision)
    log_posterior = _LOG_PRIOR - misfit / 2
    posterior = np.exp(log_posterior - log_posterior.max()).cumsum()

    draws = min(_DRAWS, max(_MOST_MEANS_DRAWN // len(observed), 100))
    picked = posterior.searchsorted((np.arange(draws) + 0.5) / draws * posterior[-1])
    centres = centre[picked] + rng.standard_normal(draws) / np.sqrt(precision[picked])
    trust = weight * spreads**2
    means: Floats = rng.standard_normal((len(observed), draws))
    means *= np.sqrt(trust * noise[:, None]).take(picked, axis=1)
    # Each draw is left relative to its own centre: regret depends on differences alone.
    means += trust.take(picked, axis=1) * (observed[:, None] - centres)
    return means
