"""`bandit-worker sandbox`"""

import time

import click

from worker.sandbox.process import check, until_stopped
from worker.sandbox.servers import sandbox


@click.command()
def command() -> None:
    """Run a local Kafka and Redis until stopped, and print the settings that reach them.

    They listen on free loopback ports, and their data goes when they stop.
    """
    with until_stopped(), sandbox() as servers:
        click.echo(f"# {servers.title}\n{servers.exports}\n# ready")
        while True:
            time.sleep(0.5)
            check(servers.processes)
