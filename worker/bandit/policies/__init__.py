"""The policies. A new one is a file here and a name in `POLICIES`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from worker.bandit.policies.auto import Auto
from worker.bandit.policies.base import IndexPolicy, Policy, RandomPolicy
from worker.bandit.policies.epsilon_greedy import EpsilonGreedy
from worker.bandit.policies.kl_ucb import KlUcb
from worker.bandit.policies.thompson import Thompson
from worker.bandit.policies.ucb1 import Ucb1
from worker.bandit.policies.ucb1_tuned import Ucb1Tuned
from worker.bandit.policies.ucb_normal import UcbNormal

__all__ = ["POLICIES", "IndexPolicy", "Policy", "RandomPolicy", "build_policy", "parse_policy"]

_CLASSES: tuple[Any, ...] = (Ucb1, Ucb1Tuned, UcbNormal, KlUcb, Thompson, EpsilonGreedy, Auto)
POLICIES: dict[str, Any] = {policy.name: policy for policy in _CLASSES}


def build_policy(name: str, parameters: Mapping[str, object]) -> Policy:
    """Raises ValueError for an unknown name, an unknown parameter or a bad value."""
    if name not in POLICIES:
        raise ValueError(f"there is no policy {name!r}: choose from {', '.join(POLICIES)}")
    known = [field.name for field in dataclasses.fields(POLICIES[name])]
    for parameter in parameters:
        if parameter not in known:
            raise ValueError(f"{name} has no parameter {parameter!r}: it takes {', '.join(known) or 'none'}")
    policy: Policy = POLICIES[name](**parameters)
    return policy


def parse_policy(text: str) -> Policy:
    """From `ucb1`, `ucb1:c=1.5` or `epsilon-greedy:epsilon=1,decay=0.001`. Raises ValueError."""
    name, _, rest = text.partition(":")
    parameters = {}
    for setting in filter(None, rest.split(",")):
        key, _, value = setting.partition("=")
        try:
            parameters[key.strip()] = float(value)
        except ValueError:
            raise ValueError(f"{setting!r} is not PARAMETER=NUMBER, as in ucb1:c=1.5") from None
    return build_policy(name.strip().lower(), parameters)
