import time

import click

from worker.cli.copying import copy_to_topic
from worker.cli.options import with_settings
from worker.cli.output import moment, no_experiment, print_table, printable
from worker.schema.time import parse_moment
from worker.settings import Settings
from worker.store.removal import apply_cut, plan_cut
from worker.store.store import Store


@click.command("cut")
@click.argument("experiment")
@click.option(
    "--from", "start", required=True, type=parse_moment, metavar="TIME", help="Such as 2027-01-04T09:00Z."
)
@click.option(
    "--to", "end", required=True, type=parse_moment, metavar="TIME", help="The first moment to keep."
)
@click.option("--yes", is_flag=True, help="Make the cut. Without this, only show what it would remove.")
@with_settings("store", "kafka")
def command(settings: Settings, experiment: str, start: float, end: float, yes: bool) -> None:
    """Take the impressions of a time range, and their rewards, out of an experiment's statistics for good."""
    store = Store(settings, create=False)
    if not store.knows(experiment):
        raise no_experiment(experiment)
    catalog = store.catalog_of(experiment)
    cut = plan_cut(catalog, experiment, start, end, time.time())
    widened = "" if (cut.start, cut.end) == (start, end) else " (widened to whole time buckets)"
    click.echo(f"{printable(experiment)}, from {moment(cut.start)} to {moment(cut.end)}{widened}:")
    rows = ((arm, f"{shown:,.0f}", f"{reward:,.10g}") for arm, (shown, reward) in sorted(cut.removed.items()))
    print_table(("arm", "impressions", "reward"), rows, numbers=(1, 2))
    if cut.end > time.time():
        click.echo(f"Impressions still to come before {moment(cut.end)} are cut as well.")
    if yes:
        apply_cut(catalog, experiment, cut)
    click.echo(
        "These are cut." if yes else "Nothing was changed. Add --yes to cut these; it cannot be undone."
    )
    if yes:
        copy_to_topic(store)
