import collections

import numpy as np

from benchmarks.lab.common import at_most, clicks_of, near, regret
from worker.bandit.choice import Rules, choose, tally
from worker.bandit.evidence import Evidence
from worker.bandit.pending import FADE_SECONDS, settle
from worker.bandit.policies import parse_policy
from worker.lab.late import LateClicks
from worker.lab.spread import spread


def serve(policy, means, shown_share, selections, runs=100, flush=100, lag=10):
    """One process, whose feedback is `lag` flushes late. Gives selections and impressions by run and arm."""
    rules, rng = Rules(parse_policy(policy)), np.random.default_rng(0)
    chosen, shown, impressions, clicks, outstanding, mark = np.zeros((6, runs, len(means)))
    on_the_way = collections.deque()
    for _ in range(selections // flush):
        left = settle(outstanding, mark, impressions, FADE_SECONDS / 20)  # It halves in 20 flushes.
        evidence = Evidence.of(impressions, clicks, clicks).with_pending(left)
        new = tally(choose(rules, evidence, flush, rng).arms, len(means))
        outstanding, mark = left + new, impressions.copy()
        on_the_way.append(rng.binomial(new.astype(int), shown_share))
        chosen += new
        shown += on_the_way[-1]
        if len(on_the_way) > lag:
            impressions += (seen := on_the_way.popleft())
            clicks += clicks_of(seen, means, rng)
    return chosen, shown


def pending(_):
    """means .3 .7 .5, feedback 1,000 selections late, a flush every 100"""
    means = [0.3, 0.7, 0.5]
    yield near("ucb1, regret in 20,000", regret(serve("ucb1", means, 1, 20_000)[1], means).mean(), 229)
    for policy in "ucb1", "auto", "thompson":
        share = serve(policy, [*means, 0.5], [1, 1, 1, 0], 20_000)[0][:, 3].mean() / 200
        title = f"{policy}, % of selections to a fourth arm that is never shown"
        yield (
            near(title, share, 2.4) if policy == "ucb1" else (f"{title}: {share:.1f}, at most 5", share <= 5)
        )
    yield near(
        "ucb1, a fifth of 200,000 shown", regret(serve("ucb1", means, 0.2, 200_000)[1], means).mean(), 120
    )
    for policy in "auto", "thompson":
        for rates in means, [0.02, 0.03, 0.04]:
            # Five times the traffic, so that both have the same impressions a second and the same lag.
            fifth = regret(serve(policy, rates, 0.2, 200_000, runs=300, flush=500)[1], rates).mean()
            whole = regret(serve(policy, rates, 1, 40_000, runs=300)[1], rates).mean()
            yield at_most(f"{policy} on {rates}, a fifth shown over all shown", fifth, whole, 1.15)


def newcomer(policy, delay, corrected, rate=0.03, runs=100):
    means, rng = np.array([0.02] * 4 + [rate]), np.random.default_rng(0)
    policy, world, lost = parse_policy(policy), LateClicks((runs, 5), delay, 100, rng), 0
    for done in range(0, 200_000, 100):
        arms = 4 if done < 100_000 else 5
        counts = world.effective_impressions() if corrected else world.impressions
        evidence = Evidence.of(counts[:, :arms], world.clicks[:, :arms], world.clicks[:, :arms])
        shown = np.pad(spread(policy, evidence, 100, rng), [(0, 0), (0, 5 - arms)])
        world.add(shown, clicks_of(shown, means, rng), 100)
        lost += regret(shown[:, :arms], means[:arms]).mean()
    return lost


def late(_):
    """four arms at 2%, one at 3% added midway in 200,000 rounds; clicks 20,000 rounds late on average"""
    for policy in "thompson", "auto", "ucb1":
        prompt, ignored, learnt = (
            newcomer(policy, *way) for way in [(1, False), (20_000, False), (20_000, True)]
        )
        removed = (ignored - learnt) / (ignored - prompt)
        text = f"{policy}: no delay {prompt:.0f}, ignored {ignored:.0f}, learnt {learnt:.0f}"
        yield (
            (text, None)
            if policy == "ucb1"
            else (f"{text}; {removed:.0%} removed, at least 80%", removed >= 0.8)
        )
    for policy in "thompson", "auto":
        prompt, learnt = (newcomer(policy, delay, True, rate=0.01, runs=50) for delay in (1, 20_000))
        yield f"{policy}, the new arm at 1% instead: no delay {prompt:.0f}, learnt {learnt:.0f}", None
