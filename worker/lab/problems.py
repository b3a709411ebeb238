"""What a simulation plays against."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from worker.bandit.evidence import Bools, Floats, RewardRange
from worker.errors import UserError
from worker.lab.spelling import check_spelling
from worker.lab.tables import Chunk, read_table

_BINARY = re.compile(r"\s*([01]([.,]0*)?|true|false|yes|no)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Problem:
    """One or more tests. An arm pays the top of `reward_range` with its chance, else the bottom."""

    arms: list[str]
    tests: list[Floats]
    table: Bools | None = None  # what each arm pays in each round, in place of chance
    reward_range: RewardRange = (0, 1)
    notes: Sequence[str] = ()  # what the user should know about how it was read


def from_means(text: str) -> Problem:
    means = []
    for word in text.strip().rstrip(",").split(","):
        try:
            means.append(float(word.strip().removesuffix("%")) / (100 if "%" in word else 1))
        except ValueError:
            means.append(np.nan)
        if not 0 <= means[-1] <= 1:
            raise UserError(f"--means: {word!r} is not a chance from 0 to 1. Write them like 0.3,0.7,0.5.")
    return Problem([str(arm) for arm in range(len(means))], [np.array(means)])


def from_table(path: Path) -> Problem:
    """A row for each round and a 0/1 column for each arm. Other columns, such as a date, are left out."""
    chunks = read_table(path)
    first = next(chunks)
    arms = [column for column in first.columns if _is_arm(first, column)]
    if not arms:
        raise UserError(f"{path} has no column of 0s and 1s. For impressions and clicks, use --rates.")
    parts = [
        np.column_stack([_paid(chunk, arm) for arm in arms]) for chunk in itertools.chain([first], chunks)
    ]
    table = np.concatenate(parts)
    notes = [
        f"Column {name!r} is left out: it is not 0s and 1s." for name in first.columns if name not in arms
    ]
    return Problem(arms, [table.mean(0)], table, notes=notes + check_spelling(arms, "arms"))


def _paid(chunk: Chunk, arm: str) -> Bools:
    values = chunk.numbers(arm)
    chunk.require((values == 0) | (values == 1), arm, "must be 0 or 1")
    return np.asarray(values == 1)


def _is_arm(chunk: Chunk, column: str) -> bool:
    """An arm with a few bad cells is still an arm, so that they are refused."""
    try:
        _paid(chunk, column)
    except UserError:
        return 2 * sum(bool(_BINARY.fullmatch(cell)) for cell in chunk.cells[column]) > len(chunk)
    return True


def from_rates(path: Path) -> Problem:
    """Rows of test, arm, impressions and clicks. Rows for the same arm of a test are added up."""
    tests: dict[str, dict[str, Floats]] = {}
    for chunk in read_table(path, ["arm", "impressions", "clicks"], optional=["test"]):
        counts = np.column_stack([chunk.counts("impressions"), chunk.counts("clicks")])
        chunk.require(counts[:, 1] <= counts[:, 0], "clicks", "must not exceed the impressions")
        names = chunk.names("test") if "test" in chunk.columns else [""] * len(chunk)
        for test, arm, row in zip(names, chunk.names("arm"), counts, strict=True):
            arms = tests.setdefault(test, {})
            arms[arm] = arms.get(arm, 0.0) + row
    rates = []
    for test, arms in tests.items():
        for arm, (impressions, _) in arms.items():
            if not impressions:
                raise UserError(
                    f"{path}: arm {arm!r} of test {test!r} has no impressions, so no rate. Delete its row."
                )
        rates.append(np.array([clicks / impressions for impressions, clicks in arms.values()]))
    arm_notes = [note for names in tests.values() for note in check_spelling(names, "arms")]
    notes = check_spelling(tests, "tests") + arm_notes[:1]
    if len(tests) == 1:
        return Problem(list(arms), rates, notes=notes)
    # Names mean nothing across tests, so arms go by their rank in their own.
    ranks = ["best", *(f"#{rank}" for rank in range(2, max(map(len, rates)) + 1))]
    return Problem(ranks, [np.sort(test)[::-1] for test in rates], notes=notes)


def from_report(report: Mapping[str, Any]) -> Problem:
    """From a live experiment's estimates: the arms that have been shown."""
    low, high = report.get("reward_range") or (0, 1)
    shown = {arm: stats for arm, stats in report["stats"].items() if stats["impressions"]}
    if not shown:
        raise UserError(f"{report['name']!r} has no impressions yet, so nothing to imitate. Try --means.")
    means = np.array([stats["reward_sum"] / stats["impressions"] for stats in shown.values()])
    notes = [
        f"Arm {arm!r} is left out: it has no impressions." for arm in report["stats"] if arm not in shown
    ]
    if (low, high) != (0, 1):
        notes.append(f"Each reward is taken to be {low:g} or {high:g}, which is noisier than real ones.")
    return Problem(list(shown), [np.clip((means - low) / (high - low), 0, 1)], None, (low, high), notes)
