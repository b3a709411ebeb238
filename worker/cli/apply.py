from pathlib import Path

import click

from worker.cli.copying import copy_to_topic
from worker.cli.options import with_settings
from worker.cli.output import printable
from worker.schema.changes import differences
from worker.schema.definitions import read_definitions
from worker.settings import Settings
from worker.store.connection import connect
from worker.store.store import Store, stored_shards


@click.command("apply")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@with_settings("store", "kafka")
def command(settings: Settings, file: Path, dry_run: bool) -> None:
    """Create or update the [experiments.NAME] tables of a TOML file.

    Counts and pauses stay, and so do experiments that the file does not name.
    """
    definitions = read_definitions(file)
    store = Store(settings) if not dry_run or stored_shards(connect(settings), settings) else None
    for name, new in definitions.items():
        old = store.record(name).definition if store else None
        if store and not dry_run:
            store.define(name, new)
        verb = "unchanged" if old == new else "updated" if old else "created"
        click.echo(f"{printable(name)}: {'would be ' * (dry_run and old != new)}{verb}")
        for line in differences(old, new):
            click.echo(f"  {printable(line)}")
    if not definitions:
        click.echo(f"{file} has no [experiments.NAME] table; nothing was changed.")
    elif store and not dry_run:
        copy_to_topic(store, lambda: [store.define(*each) for each in definitions.items()])
