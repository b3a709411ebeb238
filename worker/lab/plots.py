"""Draws what `simulate` found."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from worker.bandit.intervals import Z95, mean_intervals
from worker.errors import UserError
from worker.lab.problems import Problem
from worker.lab.simulator import Outcome

_MOST_BARS = 15
_MOST_INTERVALS = 6
_ARM_COLOURS = matplotlib.colormaps["Dark2"]
Outcomes = Sequence[tuple[str, Outcome]]


def check_path(path: Path) -> None:
    """Refuses now what would fail after a long run."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise UserError(f"--plot: {path} must end in .png, .svg, .pdf or .jpg.")
    if not path.parent.is_dir():
        raise UserError(f"--plot: there is no folder {path.parent}.")


def plot(path: Path, problem: Problem, outcomes: Outcomes) -> None:
    """Regret and selections side by side, and under them each policy's intervals."""
    columns = min(len(outcomes), 4)
    rows = math.ceil(len(outcomes) / columns)
    # An arm's name is text, even if it has dollar signs.
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=(12, 4.4 + 3 * rows), layout="constrained")
        top, bottom = np.ravel(np.array(figure.subfigures(2, height_ratios=[4.4, 3 * rows])))
        left, right = top.subplots(1, 2)
        _regret(left, outcomes)
        _selections(right, problem, outcomes)
        panels = bottom.subplots(rows, columns, sharey=True, squeeze=False).ravel()
        for panel, (label, outcome) in zip(panels, outcomes, strict=False):
            panel.set_title(label, fontsize="medium")
            lines, names = _intervals(panel, problem, outcome)
        for panel in panels[len(outcomes) :]:
            panel.set_visible(False)
        bottom.suptitle("Each arm's 95% interval in one run; dotted, its true mean")
        bottom.legend(lines, names, loc="outside right center", title="arm", frameon=False)
        try:
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise UserError(f"--plot: cannot write {path}: {error.strerror}.") from None


def _regret(axes: Axes, outcomes: Outcomes) -> None:
    for label, outcome in outcomes:
        rounds, regret, band = (
            np.r_[0, x] for x in (outcome.rounds, outcome.regret, Z95 * outcome.regret_se)
        )
        axes.plot(rounds, regret, label=label)
        axes.fill_between(rounds, regret - band, regret + band, alpha=0.2)
    axes.set(title="Mean regret, with its 95% band", xlabel="rounds", ylabel="regret", ylim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False)


def _selections(axes: Axes, problem: Problem, outcomes: Outcomes) -> None:
    arms = np.sort(np.argsort(-sum(outcome.pulls for _, outcome in outcomes))[:_MOST_BARS])
    places, width = np.arange(len(arms)), 0.8 / len(outcomes)
    for number, (_, outcome) in enumerate(outcomes):
        axes.bar(places - 0.4 + width * number, outcome.pulls[arms], width, align="edge")
    names = [_short(problem.arms[arm]) for arm in arms]
    crowded = len(names) * max(map(len, names)) > 55
    axes.set_xticks(places, names, rotation=35 * crowded, ha="right" if crowded else "center")
    some = f" (the {len(arms)} most chosen of {len(problem.arms)})" if len(arms) < len(problem.arms) else ""
    axes.set(title="Mean selections", xlabel="arm" + some)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def _intervals(axes: Axes, problem: Problem, outcome: Outcome) -> tuple[list[Artist], list[str]]:
    (low, high), means = problem.reward_range, problem.tests[0]
    arms = np.sort(np.argsort(-means)[:_MOST_INTERVALS])
    impressions, clicks = outcome.first_run[..., arms]
    lower, upper = low + (high - low) * np.array(mean_intervals(impressions, clicks, clicks, (0, 1)))
    truths, lines = low + (high - low) * means[arms], []
    for number, truth in enumerate(truths):
        colour = _ARM_COLOURS(number)
        axes.fill_between(outcome.rounds, lower[:, number], upper[:, number], color=colour, alpha=0.25, lw=0)
        lines.append(axes.axhline(truth, color=colour, linestyle=":"))
    margin = max(np.ptp(truths), (truths.max() - low) / 4, 1e-4)
    axes.set(xlabel="rounds", ylim=(max(truths.min() - margin, low), min(truths.max() + margin, high)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return [*lines], [_short(problem.arms[arm]) for arm in arms]


def _short(name: str) -> str:
    return name if len(name) <= 24 else name[:23] + "…"
