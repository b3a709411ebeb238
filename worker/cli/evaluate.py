import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from worker.cli.output import print_table

if TYPE_CHECKING:
    from worker.lab.evaluate import Evaluation


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--policy",
    "policies",
    multiple=True,
    default=["uniform"],
    help="uniform (the default), arm:NAME, or a policy that learns, such as ucb1:c=1.5. May be repeated.",
)
@click.option("--arm-column", default="arm", show_default=True, help="The arm that was shown.")
@click.option("--reward-column", default="reward", show_default=True, help="What it earned; 0 for nothing.")
@click.option("--propensity-column", default="propensity", show_default=True, help="The chance it had.")
@click.option("--experiment", help="Use only the rows with this name in the column `experiment`.")
@click.option("--holdout-only", is_flag=True, help="Use only the rows with `holdout` in the column `group`.")
@click.option(
    "--batch",
    type=click.IntRange(1, 1_000_000),
    help="Selections between updates in a replay. Default: 1, or enough for at most 5,000 updates.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Repeats a replay.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    file: Path, policies: tuple[str, ...], batch: int | None, seed: int, as_json: bool, **log: Any
) -> None:
    """Judge policies on a log of past selections.

    FILE is a CSV with a row for each impression, in time order.
    """
    from worker.lab.evaluate import evaluate
    from worker.lab.evaluate_log import Log

    evaluation = evaluate(Log(file, **log), policies, batch, seed)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(evaluation), indent=2))
    else:
        _show(evaluation)
    for warning in evaluation.warnings:
        click.echo(f"Warning: {warning}", err=True)


def _show(evaluation: "Evaluation") -> None:
    click.echo(
        f"{evaluation.rows:,} rows, {evaluation.arms:,} arms. "
        f"The logged policy earned {evaluation.logged_mean:.5g} an impression; these would have earned:\n"
    )
    rows = (
        (
            each.policy + ("*" if each.batch else ""),
            f"{each.snips:.5g}",
            f"{each.lower:.3g} to {each.upper:.3g}",
            f"{each.ips:.5g}",
            f"{each.ips_lower:.3g} to {each.ips_upper:.3g}",
            f"{each.effective_rows:,.0f}",
        )
        for each in evaluation.policies
    )
    print_table(
        ("policy", "SNIPS", "95% interval", "IPS", "95% interval", "effective rows"), rows, range(1, 6)
    )
    for batch in {each.batch for each in evaluation.policies if each.batch}:
        click.echo(f"* One replay of that many rounds, in batches of {batch:,}; a longer run learns more.")
