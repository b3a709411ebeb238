import click

from worker import supervisor
from worker.cli.options import with_settings
from worker.settings import Settings
from worker.telemetry import logs


@click.command("serve")
@with_settings("serve", "store", "kafka", "events")
def command(settings: Settings) -> None:
    """Run the worker: count the events, and answer selection requests."""
    logs.configure(settings.log_level)
    supervisor.serve(settings)
