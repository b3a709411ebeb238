"""What an operator says about an experiment."""

import math
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from worker.bandit.choice import Rules
from worker.bandit.policies import build_policy
from worker.errors import UserError
from worker.schema import limits
from worker.schema.batch import Cutoffs
from worker.schema.documents import read_toml
from worker.schema.time import parse_duration

Share = Annotated[float, Meta(ge=0, le=1)]
_Reward = Annotated[float, Meta(ge=-limits.REWARD_SIZE, le=limits.REWARD_SIZE)]
DEFAULT_RANGE = (0.0, 1.0)


class Definition(Struct, forbid_unknown_fields=True):
    arms: Annotated[list[limits.Name], Meta(min_length=1, max_length=limits.ARMS_PER_EXPERIMENT)]
    policy: str | dict[str, Any] = "ucb1"
    reward_range: tuple[_Reward, _Reward] = DEFAULT_RANGE
    holdout: Share = 0.0
    min_share: Share = 0.0
    max_share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    half_life: str | Annotated[float, Meta(ge=0.001, le=1e12)] | None = None

    def __post_init__(self) -> None:
        self.arms = [limits.checked_name(arm, "arms") for arm in self.arms]
        arm, times = Counter(self.arms).most_common(1)[0]
        if times > 1:
            raise ValueError(f"`arms` names {arm!r} {times} times")
        low, high = self.reward_range
        if not low <= 0 <= high or high - low < 1e-12:
            raise ValueError("`reward_range` must be [low, high] around 0, which is what no reward earns")
        if self.min_share * len(self.arms) > 1 + 1e-9:
            raise ValueError(f"`min_share` cannot be given to each of {len(self.arms)} arms: that is over 1")
        if self.max_share * len(self.arms) < 1 - 1e-9:
            raise ValueError(f"`max_share` leaves traffic that none of the {len(self.arms)} arms may take")
        for field, check in (("policy", self.rules), ("half_life", self.half_life_seconds)):
            try:
                check()
            except ValueError as error:
                raise ValueError(f"`{field}`: {error}") from None

    def rules(self) -> Rules:
        parameters = {"name": self.policy} if isinstance(self.policy, str) else dict(self.policy)
        if "name" not in parameters:
            raise ValueError("`name` is missing")
        policy = build_policy(str(parameters.pop("name")), parameters)
        return Rules(policy, self.min_share, self.max_share)

    def half_life_seconds(self) -> float | None:
        return parse_duration(self.half_life) if isinstance(self.half_life, str) else self.half_life


class Forgotten(Struct, frozen=True, omit_defaults=True):
    """What one `forget` took away."""

    kind: Literal["arm", "segment"]
    names: tuple[str, ...]  # these never count again, unless they are declared arms
    # In a rebuild or a retry, nor does an event from before the cutoffs whose name matches the glob. A cap
    # may have refused it, so that it is not among the names. Arms that were declared then are `kept`.
    glob: str = ""
    before: Cutoffs = {}
    kept: tuple[str, ...] = ()


# A cell that had a place when a cap was reached: its arm, segment and group, and until when it had it.
Reservation = tuple[str, str, str, int]


class Record(Struct, frozen=True, omit_defaults=True, dict=True):
    """All that is known of one experiment and cannot be read again from its events."""

    definition: Definition | None = None
    paused: frozenset[str] = frozenset()
    # Spans of Unix seconds, [from, to), whose impressions and their rewards do not count.
    cuts: tuple[tuple[int, int], ...] = ()
    # The revision of the last purge, and how far the topics had been counted then.
    purge: int = 0
    purged_before: Cutoffs = {}
    # What the `--experiments` file said when it was last applied.
    applied: Definition | None = None
    forgotten: dict[str, Forgotten] = {}  # by an id of its own
    reserved: dict[int, list[Reservation]] = {}  # by the block that they were in

    @cached_property
    def half_life(self) -> float:
        """In seconds; infinite if counts do not fade."""
        return (self.definition and self.definition.half_life_seconds()) or math.inf

    @cached_property
    def forgotten_arms(self) -> frozenset[str]:
        return self._forgotten("arm").difference(self.arms)

    @cached_property
    def forgotten_segments(self) -> frozenset[str]:
        return self._forgotten("segment")

    def _forgotten(self, kind: str) -> frozenset[str]:
        return frozenset(name for each in self.forgotten.values() if each.kind == kind for name in each.names)

    @cached_property
    def counting_rules(self) -> int:
        """A hash of all that, when it changes, has the experiment's sums worked out anew from its history."""
        return xxh3_64_intdigest(repr((self.half_life, self.cuts, sorted(self.forgotten))).encode())

    @cached_property
    def arms(self) -> dict[str, None]:
        """The declared arms, as an ordered set."""
        return dict.fromkeys(map(str, self.definition.arms if self.definition else ()))

    @property
    def reward_range(self) -> tuple[float, float]:
        return self.definition.reward_range if self.definition else DEFAULT_RANGE

    def with_declared_unforgotten(self) -> "Record":
        """Declaring an arm ends its `forget`, so its new counts stay if it leaves the definition again."""
        forgotten = {
            key: msgspec.structs.replace(each, names=tuple(n for n in each.names if n not in self.arms))
            for key, each in self.forgotten.items()
            if each.kind == "arm"
        }
        return msgspec.structs.replace(self, forgotten=self.forgotten | forgotten)

    def with_paused(self, arm: str, paused: bool) -> "Record":
        arms = self.paused | {arm} if paused else self.paused - {arm}
        if len(arms) > max(len(self.paused), limits.ARMS_PER_EXPERIMENT):
            raise limits.LimitError(f"the limit of {limits.ARMS_PER_EXPERIMENT} paused arms is reached")
        return msgspec.structs.replace(self, paused=arms)


UNDECLARED = Record()


def read_definitions(path: Path) -> dict[str, Definition]:
    """The `[experiments.NAME]` tables of a TOML file; one fault refuses them all."""
    document = read_toml(path)
    tables = document.pop("experiments", {})
    if document or not isinstance(tables, dict):
        key = next(iter(document), "[[experiments]]")
        raise UserError(f"{path}: unexpected `{key}`; each experiment is a table [experiments.NAME]")
    definitions = {}
    for name, table in tables.items():
        try:
            definitions[limits.checked_name(name, "name")] = msgspec.convert(table, Definition)
        except ValueError as error:
            raise UserError(f"{path}: experiment {name!r}: {error}. Nothing was applied.") from None
    return definitions
