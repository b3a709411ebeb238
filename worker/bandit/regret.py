"""What exploring has cost: Σ impressions · (best mean - mean), with the true means unknown.

Putting in the observed means misleads: a new arm with one click in one impression would seem the best by
far, and equal arms would seem to differ. So the means are drawn from a hierarchical normal posterior, in
which the arms may well be all alike.
"""

from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from worker.bandit.evidence import Floats, RewardRange
from worker.bandit.intervals import Interval, moments

# The spread between arms, as a share of the overall mean: none with prior weight one half, else log-uniform.
_SPREADS = np.concatenate([[0], np.geomspace(0.01, 1, 30)])
_LOG_PRIOR = np.log([30] + [1] * 30)
_STEADYING_IMPRESSIONS = 100
_DRAWS = 1000
_MOST_MEANS_DRAWN = 1_000_000


def estimate_regret(
    impressions: ArrayLike, sums: ArrayLike, squares: ArrayLike, reward_range: RewardRange
) -> Interval:
    """The posterior median and 95% interval, in reward units. Arms never shown play no part.

    The same counts always give the same figures.
    """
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
    regrets = np.sort(_draw_regrets(count, offset, steadied / count, scale * _SPREADS)) * (high - low)
    return Interval(*(float(regrets[int(level * len(regrets))]) for level in (0.5, 0.025, 0.975)))


@cache
def _standard_normals(bits: int) -> NDArray[np.float32]:
    """Drawing them would take ten times as long as all the rest, so every estimate uses the same."""
    return np.random.default_rng(0).standard_normal(1 << bits, np.float32)


def _draw_regrets(count: Floats, observed: Floats, noise: Floats, spreads: Floats) -> Floats:
    """The regret under each draw of the arms' means. Their common centre has a flat prior."""
    weight = 1 / (noise[:, None] + spreads**2)
    precision = weight.sum(axis=0)
    centre = observed @ weight / precision
    misfit = (weight * (observed[:, None] - centre) ** 2 - np.log(weight)).sum(axis=0) + np.log(precision)
    log_posterior = _LOG_PRIOR - misfit / 2
    posterior = np.exp(log_posterior - log_posterior.max()).cumsum()

    arms = len(observed)
    draws = min(_DRAWS, max(_MOST_MEANS_DRAWN // arms, 100))
    normals = _standard_normals((draws * (arms + 1)).bit_length())
    of_centre, of_arms = normals[:draws], normals[draws:][: draws * arms].reshape(draws, arms)
    # Each spread gets its share of the draws, in a row. Under the first, all arms are alike and none is lost.
    ends = np.rint(posterior / posterior[-1] * draws).astype(np.intp).tolist()
    regrets, terms = np.zeros(draws), np.ones((draws, 2), np.float32)
    terms[:, 1] = of_centre
    for at, (start, end) in enumerate(pairwise(ends), 1):
        if start < end:
            trust = weight[:, at] * spreads[at] ** 2
            # Each draw is left relative to its own centre: regret depends on differences alone.
            pulls = np.array([trust * (observed - centre[at]), trust / np.sqrt(precision[at])], np.float32)
            means = of_arms[start:end] * np.sqrt(trust * noise).astype(np.float32)
            means += terms[start:end] @ pulls
            gaps = np.subtract(means.max(axis=1, keepdims=True), means, out=means)
            regrets[start:end] = gaps @ count.astype(np.float32)
    return regrets
