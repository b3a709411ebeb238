"""What the commands that change experiments do once the change is in Redis: copy it to Kafka."""

from collections.abc import Callable
from contextlib import closing

import click

from worker import kafka
from worker.backup.exchange import Exchange
from worker.backup.topic import ExperimentsTopic
from worker.errors import UnavailableError, UserError
from worker.store.store import Store
from worker.telemetry import logs


def copy_to_topic(store: Store, change: Callable[[], object] = lambda: None) -> None:
    """The change is in force already, so a failure here is only a warning.

    If the topic gives back facts that Redis had lost, `change` is made again, so that it has the last word.
    """
    logs.configure("error")
    try:
        with closing(ExperimentsTopic(store.settings)) as topic:
            exchange = Exchange(store, is_passing=True)
            exchange.restore(topic)
            if exchange.restored:
                change()
            if exchange.copy(topic):
                return
        problem = (
            f"This store does not own the topic {topic.name}. Unless it is a staging copy, "
            "run `bandit-worker check` with the workers' settings."
        )
    except (kafka.KafkaError, UnavailableError, UserError) as error:
        problem = f"{str(error).rstrip('.')}. A running worker will copy it, or else the next one to start."
    click.echo(f"The change is in force, but this command could not copy it to Kafka. {problem}", err=True)
