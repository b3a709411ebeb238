from typing import Literal

import click

from worker.cli.copying import copy_to_topic
from worker.cli.options import with_settings
from worker.cli.output import no_experiment, print_table, printable
from worker.cli.stats import read_snapshot
from worker.settings import Settings
from worker.store.removal import apply_forget, plan_forget

_SHOWN = 20
_EFFECTS = {
    "arm": "Their counts go, and they never count again unless they are declared.",
    "segment": "Their counts stay with their arms, and their later events count without a segment.",
}


@click.command("forget")
@click.argument("experiment")
@click.option("--arm", metavar="GLOB", help="The undeclared arms to forget, such as 'user-*'.")
@click.option("--segment", metavar="GLOB", help="The segments to forget.")
@click.option("--yes", is_flag=True, help="Forget them. Without this, only show what would go.")
@with_settings("store", "kafka")
def command(settings: Settings, experiment: str, arm: str | None, segment: str | None, yes: bool) -> None:
    """Free arms or segments of an experiment from the caps, for good."""
    if bool(arm) == bool(segment):
        raise click.UsageError("give either --arm or --segment")
    kind: Literal["arm", "segment"] = "arm" if arm else "segment"
    snapshot = read_snapshot(settings, experiment)
    if not (found := snapshot.find(experiment)):
        raise no_experiment(experiment)
    catalog = snapshot.store.catalog_of(experiment)
    plan = plan_forget(catalog, experiment, kind, arm or segment or "")
    if plan.kept:
        click.echo(f"Declared arms are never forgotten, so {len(plan.kept):,} that match will stay.")
    if not plan.names:
        raise click.ClickException(
            f"no {kind} that can be forgotten matches {plan.glob!r}; nothing was changed"
        )

    tally = found.tally
    names, sums = (
        (tally.arms, tally.by_arm(tally.totals)) if arm else (tally.segments, tally.by_segment(tally.totals))
    )
    rows = [(name, sums[names[name], 0], sums[names[name], 1]) for name in plan.names if name in names]
    rows.sort(key=lambda row: -row[1])
    impressions = sum(row[1] for row in rows)
    click.echo(
        f"{printable(experiment)}: {len(plan.names):,} {kind}s match, with {impressions:,.0f} impressions."
    )
    lines = ((name, f"{shown:,.0f}", f"{reward:,.10g}") for name, shown, reward in rows[:_SHOWN])
    print_table((kind, "impressions", "reward"), lines, numbers=(1, 2))
    if len(rows) > _SHOWN:
        click.echo(f"and {len(rows) - _SHOWN:,} more, with no more impressions each")
    click.echo(_EFFECTS[kind])
    if yes:
        apply_forget(catalog, experiment, plan)
    click.echo(
        "These are forgotten."
        if yes
        else "Nothing was changed. Add --yes to forget these; it cannot be undone."
    )
    if yes:
        copy_to_topic(snapshot.store)
