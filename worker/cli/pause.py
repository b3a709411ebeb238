from functools import partial

import click

from worker.cli.copying import copy_to_topic
from worker.cli.options import with_settings
from worker.cli.output import no_experiment, printable
from worker.errors import UserError
from worker.schema.limits import LimitError, checked_name
from worker.settings import Settings
from worker.store.store import Store


def make_command(name: str, help: str) -> click.Command:
    @click.command(name, help=help)
    @click.argument("experiment")
    @click.argument("arm")
    @with_settings("store", "kafka")
    def run(settings: Settings, experiment: str, arm: str) -> None:
        store = Store(settings, create=False)
        is_known = store.knows_arm(experiment, arm)
        if not is_known and not store.knows(experiment):
            raise no_experiment(experiment)
        if not is_known and name == "resume":
            raise UserError(f"the experiment {experiment!r} has no arm {arm!r}")
        try:
            change = partial(store.set_paused, experiment, checked_name(arm, "arm"), name == "pause")
            change()
        except LimitError as error:
            raise UserError(str(error)) from None
        click.echo(printable(f"{experiment}: {arm} is {name}d"))
        if not is_known:
            click.echo("That arm is not declared and has not been seen yet. If it is misspelt, resume it.")
        copy_to_topic(store, change)

    return run


command = make_command("pause", "Stop choosing an arm, on every replica, until it is resumed.")
