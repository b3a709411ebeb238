from contextlib import closing

import click

from worker import kafka
from worker.backup.exchange import Exchange
from worker.backup.topic import ExperimentsTopic
from worker.cli.options import with_settings
from worker.errors import UnavailableError
from worker.settings import Settings
from worker.store.store import Store
from worker.telemetry import logs


@click.command("claim")
@click.option("--yes", is_flag=True, help="Claim the topic. Without this, only show whose it is.")
@with_settings("store", "kafka", also=["replication_factor"])
def command(settings: Settings, yes: bool) -> None:
    """Make this store the one that writes the experiments topic. Never run it on a staging copy."""
    logs.configure("error")
    store = Store(settings, create=False)
    try:
        with closing(ExperimentsTopic(settings)) as topic:
            topic.read()
            owner = topic.contents.owner
            whose = f"the store {owner.store}" if owner else "no store"
            click.echo(f"This is the store {store.id}. The topic {topic.name} belongs to {whose}.")
            if yes:
                exchange = Exchange(store)
                exchange.restore(topic)
                if not exchange.copy(topic, claim=True):
                    raise UnavailableError("another store claimed the topic at the same moment")
                click.echo("The topic now holds this store's experiments, and no other store may write it.")
            elif not owner or owner.store != store.id:
                click.echo("Nothing was changed. Add --yes to claim it, unless this store is a staging copy.")
    except kafka.KafkaError as error:
        raise UnavailableError(f"Kafka at {settings.kafka}: {error}") from None
