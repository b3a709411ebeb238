from pathlib import Path

import click

from worker.cli.copying import copy_to_topic
from worker.cli.options import with_settings
from worker.settings import Settings
from worker.store.store import Store
from worker.store.transfer import import_store


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Discard the experiments and counts that the store holds.")
@with_settings("store", "kafka")
def command(settings: Settings, file: Path, replace: bool) -> None:
    """Load an exported store. It gets a new id, and ingest goes on from the export's offsets."""
    import_store(settings, file, replace)
    click.echo(f"Imported {file} into the namespace {settings.namespace}")
    copy_to_topic(Store(settings))
