from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from worker.cli.options import with_settings
from worker.cli.output import printable
from worker.schema.definitions import Definition, read_definitions
from worker.settings import Settings
from worker.store.connection import connect
from worker.store.store import Store, stored_shards


def _differences(old: Definition, new: Definition) -> Iterator[str]:
    had, has = set(old.arms), set(new.arms)
    yield from (f"+ arm {arm}" for arm in new.arms if arm not in had)
    yield from (f"- arm {arm}" for arm in old.arms if arm not in has)
    for field, value in msgspec.structs.asdict(new).items():
        if (before := getattr(old, field)) != value and (field != "arms" or had == has):
            yield f"{field}: {msgspec.json.encode(before).decode()} -> {msgspec.json.encode(value).decode()}"


@click.command("apply")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@with_settings("store")
def command(settings: Settings, file: Path, dry_run: bool) -> None:
    """Create or update the [experiments.NAME] tables of a TOML file.

    Counts and pauses stay, and so do experiments that the file does not name.
    """
    definitions = read_definitions(file)
    store = Store(settings) if not dry_run or stored_shards(connect(settings), settings) else None
    for name, new in definitions.items():
        old = store.catalog_of(name)[name].definition if store else None
        if store and not dry_run:
            store.define(name, new)
        verb = "unchanged" if old == new else "updated" if old else "created"
        click.echo(f"{printable(name)}: {'would be ' * (dry_run and old != new)}{verb}")
        for line in _differences(old or Definition(new.arms), new):
            click.echo(f"  {printable(line)}")
        if not old:
            click.echo(f"  arms: {printable(', '.join(map(str, new.arms)))}")
    if not definitions:
        click.echo(f"{file} has no [experiments.NAME] table; nothing was changed.")
