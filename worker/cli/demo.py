"""`bandit-worker demo`"""

import contextlib
from collections.abc import Iterator

import click
from rich.console import Console

from worker.cli.options import with_settings
from worker.errors import UserError
from worker.sandbox.demo import Demo
from worker.sandbox.options import CLI, environment, parse
from worker.sandbox.process import HOST, Process, free_port, is_free, until_stopped
from worker.sandbox.servers import sandbox
from worker.sandbox.traffic import CAMPAIGNS
from worker.settings import Address, Settings

# The demo's own worker takes only these: settings meant for a real pipeline must not reach it.
PASSED_ON = ("namespace", "listen", "token", "admin_token", "no_auth")


@click.command()
@click.option("--worker", "url", metavar="URL", help="Send only the traffic, to this worker and to --kafka.")
@click.option(
    "--duration", type=click.FloatRange(0, min_open=True), help="Seconds of traffic. Default: until stopped."
)
@click.option(
    "--rate",
    type=click.IntRange(1, 100_000),
    default=500,
    help="Visitors a second for each experiment. Default: 500.",
)
@click.option("--seed", type=int, help="Seed of the visitors' clicks.")
@with_settings("kafka", also=PASSED_ON)
def command(settings: Settings, url: str | None, duration: float | None, rate: int, seed: int | None) -> None:
    """Run a local Kafka and Redis, a worker and simulated ad traffic, and watch the worker learn.

    The Kafka flags apply only with --worker.
    """
    console = Console(markup=False, highlight=False, emoji=False)
    with until_stopped(), contextlib.ExitStack() as stack:
        processes: list[Process] = []
        if not url:
            settings, processes = stack.enter_context(_local_worker(settings))
            host = {"0.0.0.0": HOST, "::": "::1"}.get(settings.listen.host, settings.listen.host)
            url = f"http://{Address(host, settings.listen.port)}"
        demo = Demo(settings, url, console, processes)
        for title, path in {"Status page": "/", "Metrics": "/metrics", "JSON": CAMPAIGNS[0].path}.items():
            click.echo(f"{title:12} {url.rstrip('/')}{path}")
        demo.run(rate, duration, seed)


@contextlib.contextmanager
def _local_worker(given: Settings) -> Iterator[tuple[Settings, list[Process]]]:
    options = {name: getattr(given, name) or None for name in PASSED_ON} | {"listen": _address(given.listen)}
    with sandbox(parse(options)) as servers:
        click.echo(f"{servers.title}\n{servers.exports}")
        options |= servers.options
        with Process("The worker", [*CLI, "serve"], env=environment(options)) as worker:
            yield parse(options), [*servers.processes, worker]


def _address(wanted: Address) -> Address:
    if wanted.port and is_free(wanted.port, wanted.host):
        return wanted
    if wanted.port and click.get_current_context().params["listen"]:
        raise UserError(f"Cannot listen on {wanted}: set --listen or BANDIT_LISTEN to a free address")
    return Address(wanted.host, free_port())
