from pathlib import Path

import click

from worker.cli.options import with_settings
from worker.settings import Settings
from worker.store.transfer import export_store


@click.command("export")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@with_settings("store")
def command(settings: Settings, file: Path) -> None:
    """Write definitions, counts, join state and offsets to FILE. Ingest waits; selection goes on."""
    experiments = export_store(settings, file)
    click.echo(f"Wrote {file}: {file.stat().st_size:,} bytes, experiments: {experiments:,}")
