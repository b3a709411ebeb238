import functools
import json
import math
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from worker.cli.options import with_settings
from worker.cli.output import print_table, printable
from worker.errors import UserError
from worker.settings import Settings

if TYPE_CHECKING:
    from worker.bandit.policies import Policy
    from worker.lab.problems import Problem
    from worker.lab.simulator import Outcome, Plan

_FILE = click.Path(dir_okay=False, path_type=Path)
_MOST = 10**12


def amount(text: str) -> int:
    """A whole number above zero, which may be written as 1e6 or 1_000_000."""
    try:
        value = float(text)
    except ValueError:
        value = 0
    if not 1 <= value <= _MOST or value % 1:
        raise click.BadParameter(f"{text!r} is not a whole number from 1 to 1e12")
    return int(value)


@click.command()
@click.option("--means", help="Each arm's click rate, such as 0.3,0.7,0.5.")
@click.option("--table", type=_FILE, help="A CSV with a row for each round and a 0/1 column for each arm.")
@click.option("--rates", type=_FILE, help="A CSV of test,arm,impressions,clicks. Each test is one problem.")
@click.option("--like", metavar="EXPERIMENT", help="Take the means of a live experiment.")
@click.option(
    "--policy",
    "labels",
    multiple=True,
    metavar="NAME[:c=1.5]",
    help="ucb1, ucb1-tuned, ucb-normal, kl-ucb, thompson, epsilon-greedy or auto. May be repeated. "
    "Default: ucb1, thompson and auto.",
)
@click.option("--rounds", type=amount, help="Selections in a run. Default: 10,000, or the table's rows.")
@click.option("--runs", type=amount, help="Runs of each test. Default: enough for 100 in all.")
@click.option("--batch", type=amount, default="1", help="Selections between updates. Default: 1.")
@click.option(
    "--delay", type=click.IntRange(0, _MOST), default=0, metavar="ROUNDS", help="A click's mean delay."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Repeats a run.")
@click.option("--trace", is_flag=True, help="Print every round of one run. Default then: ucb1, 20 rounds.")
@click.option("--plot", type=_FILE, help="Draw regret, selections and intervals to a .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@with_settings("store")
def command(
    settings: Settings,
    labels: tuple[str, ...],
    rounds: int | None,
    runs: int | None,
    batch: int,
    delay: int,
    seed: int | None,
    trace: bool,
    plot: Path | None,
    as_json: bool,
    **sources: Any,
) -> None:
    """Compare policies on simulated traffic.

    Give one of --means, --table, --rates and --like; only --like uses Redis. Regret is the reward lost by not
    always showing the best arm.
    """
    from worker.lab.simulator import Plan
    from worker.lab.trace import trace as lines

    labels = labels or (("ucb1",) if trace else ("ucb1", "thompson", "auto"))
    policies = [(label, _policy(label)) for label in labels]
    draw = _plotter(plot) if plot else None
    problem = _problem(settings, **sources)
    for note in problem.notes:
        click.echo(note, err=True)
    rows = _MOST if problem.table is None else len(problem.table)
    if rounds and rounds > rows:
        raise UserError(f"--rounds is {rounds:,}, but the table has only {rows:,} rows. Leave it out.")
    plan = Plan(
        rounds or min(rows, 20 if trace else 10_000 if problem.table is None else rows),
        runs or (1 if trace else math.ceil(100 / len(problem.tests))),
        batch,
        delay,
        secrets.randbelow(1_000_000) if seed is None else seed,
    )
    for label, policy in policies if trace else ():
        click.echo(printable(f"{label}, arms {', '.join(problem.arms)}"), err=as_json)
        for line in lines(policy, problem, plan):
            click.echo(printable(line), err=as_json)
        click.echo(err=as_json)
    outcomes = _run(policies, problem, plan)
    (_print_json if as_json else _print_table)(problem, plan, outcomes)
    if draw:
        draw(problem, outcomes)


def _policy(label: str) -> "Policy":
    from worker.bandit.policies import parse_policy

    try:
        return parse_policy(label)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--policy") from None


def _plotter(path: Path) -> "functools.partial[None]":
    try:
        from worker.lab import plots
    except ModuleNotFoundError as error:
        raise UserError(f"--plot needs {error.name}: install the extra [demo], or matplotlib.") from None
    plots.check_path(path)
    return functools.partial(plots.plot, path)


def _problem(
    settings: Settings, means: str | None, table: Path | None, rates: Path | None, like: str | None
) -> "Problem":
    from worker.lab import problems

    if [means, table, rates, like].count(None) != 3:
        raise click.UsageError("Give one of --means, --table, --rates and --like, as in --means 0.3,0.7,0.5.")
    if like is not None:
        from worker.cli.stats import read_report

        return problems.from_report(read_report(settings, like))
    if table:
        return problems.from_table(table)
    return problems.from_rates(rates) if rates else problems.from_means(means or "")


def _run(
    policies: list[tuple[str, "Policy"]], problem: "Problem", plan: "Plan"
) -> list[tuple[str, "Outcome"]]:
    from rich.console import Console
    from rich.progress import Progress

    from worker.lab.simulator import simulate

    console, outcomes = Console(stderr=True), []
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for label, policy in policies:
            task = progress.add_task(policy.name, total=plan.rounds * plan.runs * len(problem.tests))
            outcomes.append(
                (label, simulate(policy, problem, plan, functools.partial(progress.advance, task)))
            )
    return outcomes


def _print_json(problem: "Problem", plan: "Plan", outcomes: list[tuple[str, "Outcome"]]) -> None:
    policies = [
        {
            "policy": label,
            "regret": outcome.regret[-1],
            "regret_se": outcome.regret_se[-1],
            "reward": outcome.reward,
            "pulls": outcome.pulls.tolist(),
        }
        for label, outcome in outcomes
    ]
    setting = {**vars(plan), "tests": len(problem.tests), "arms": problem.arms}
    click.echo(json.dumps({**setting, "policies": policies}, indent=2))


def _print_table(problem: "Problem", plan: "Plan", outcomes: list[tuple[str, "Outcome"]]) -> None:
    tests, best, rows = len(problem.tests), problem.tests[0].argmax(), []
    for label, outcome in outcomes:
        error = f"{outcome.regret_se[-1]:,.1f}" if plan.runs * tests > 1 else "-"
        share = outcome.pulls[best] / plan.rounds
        rows.append((label, f"{outcome.regret[-1]:,.1f}", error, f"{outcome.reward:,.1f}", f"{share:.1%}"))
    what = f"{tests:,} tests" if tests > 1 else f"{len(problem.arms):,} arms, the best {problem.arms[best]!r}"
    click.echo(
        f"{what}; rounds {plan.rounds:,}, runs {plan.runs:,}, batch {plan.batch:,}, seed {plan.seed}\n"
    )
    print_table(("policy", "regret", "standard error", "reward", "on the best arm"), rows, range(1, 5))
