import click

from worker.cli.options import with_settings
from worker.cli.output import no_experiment, printable
from worker.errors import UserError
from worker.settings import Settings
from worker.store.store import Store


def make_command(name: str, help: str) -> click.Command:
    @click.command(name, help=help)
    @click.argument("experiment")
    @click.argument("arm")
    @with_settings("store")
    def run(settings: Settings, experiment: str, arm: str) -> None:
        store = Store(settings, create=False)
        if not store.knows_arm(experiment, arm):
            if not store.knows(experiment):
                raise no_experiment(experiment)
            raise UserError(f"the experiment {experiment!r} has no arm {arm!r}")
        store.set_paused(experiment, arm, name == "pause")
        click.echo(printable(f"{experiment}: {arm} is {name}d"))

    return run


command = make_command("pause", "Stop choosing an arm, on every replica, until it is resumed.")
