import asyncio
from typing import Any

import click
import msgspec

from worker.cli.options import with_settings
from worker.cli.output import moment, no_experiment, print_csv, print_table, printable
from worker.errors import UnavailableError, UserError
from worker.schema.reports import ArmStats, Report
from worker.serving.report import Figures
from worker.serving.snapshot import Snapshot
from worker.settings import Settings
from worker.store.store import Store
from worker.telemetry import logs


def read_snapshot(settings: Settings, name: str | None) -> Snapshot:
    logs.configure()
    snapshot = Snapshot(Store(settings, create=False), only=name)
    asyncio.run(snapshot.load())
    if not snapshot.read_at:
        raise UnavailableError("the store could not be read")
    return snapshot


def _reports(settings: Settings, name: str | None, segment: str = "") -> list[Report]:
    found = [each for each in read_snapshot(settings, name).experiments() if name in (None, each.name)]
    if name is not None and not found:
        raise no_experiment(name)
    if segment and not (found := [each for each in found if segment in each.tally.segments]):
        raise UserError(f"nothing was counted in a segment {segment!r}; `stats --json` lists the segments")
    return [Figures(experiment, segment).report() for experiment in found]


def read_report(settings: Settings, name: str) -> dict[str, Any]:
    """What `GET /v1/experiments/NAME` gives, straight from Redis."""
    report: dict[str, Any] = msgspec.to_builtins(_reports(settings, name)[0])
    return report


def _span(lower: float, upper: float, style: str) -> str:
    return f"{lower:{style}} to {upper:{style}}"


def _print(report: Report) -> None:
    policy = report.policy if isinstance(report.policy, str) else msgspec.json.encode(report.policy).decode()
    notes = [
        policy,
        *["not declared"] * (not report.declared),
        *[f"segment {report.segment}"] * bool(report.segment),
    ]
    click.secho(printable(f"{report.name} ({', '.join(notes)})"), bold=True)
    print_table(
        ("arm", "selections", "impressions", "share", "reward", "mean", "95% interval", "bound", "best"),
        (
            (
                arm + " (paused)" * stats.paused,
                f"{stats.selections:,}",
                f"{stats.impressions:,}",
                f"{stats.impressions / max(report.impressions, 1):.1%}",
                f"{stats.reward_sum:,.10g}",
                f"{stats.mean:.4g}",
                _span(stats.lower, stats.upper, ".3g"),
                "untried" if stats.bound is None else f"{stats.bound:.4g}",
                f"{stats.chance_best:.1%}",
            )
            for arm, stats in report.stats.items()
        ),
        numbers=range(1, 9),
    )
    regret, lift = report.regret, report.lift
    click.echo(f"Regret:  {regret.estimate:,.1f} ({_span(regret.lower, regret.upper, ',.1f')})")
    click.echo(f"Winner:  {printable(report.verdict.winner or 'none yet')}")
    if lift:
        ratio = lift.relative
        relative = f", {ratio.estimate:+.1%} ({_span(ratio.lower, ratio.upper, '+.1%')})" if ratio else ""
        click.echo(
            f"Lift:    {lift.estimate:+.3g} an impression ({_span(lift.lower, lift.upper, '+.3g')}){relative}"
        )
    for start, end in report.cuts:
        click.echo(f"Cut:     {moment(start)} to {moment(end)}")


@click.command("stats")
@click.argument("experiment", required=False)
@click.option("--segment", default="", help="Only this segment's counts.")
@click.option("--json", "style", flag_value="json", help="As the API gives them; a list without EXPERIMENT.")
@click.option("--csv", "style", flag_value="csv", help="A row for each arm, for a spreadsheet.")
@with_settings("store")
def command(settings: Settings, experiment: str | None, segment: str, style: str | None) -> None:
    """Show what each arm has earned, in one experiment or in all. It needs Redis, not a worker."""
    reports = _reports(settings, experiment, segment)
    if style == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(reports if experiment is None else reports[0])))
    elif style == "csv":
        rows = (
            (report.name, arm, *msgspec.structs.astuple(stats), arm == report.verdict.winner)
            for report in reports
            for arm, stats in report.stats.items()
        )
        print_csv(("experiment", "arm", *ArmStats.__struct_fields__, "winner"), rows)
    else:
        for at, report in enumerate(reports):
            click.echo(nl=bool(at))
            _print(report)
        if not reports:
            click.echo("There are no experiments yet.")
