"""Runs the simulated ad server against a worker, at a steady rate and under a live table."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from worker import kafka
from worker.errors import UnavailableError
from worker.sandbox.client import Client
from worker.sandbox.process import Process, check
from worker.sandbox.table import dashboard
from worker.sandbox.traffic import CAMPAIGNS, AdServer
from worker.settings import Settings

PATIENCE = 60  # seconds to wait for a worker that is starting
STEP = 0.02  # seconds between batches of visitors, roughly


class Demo:
    def __init__(self, settings: Settings, url: str, console: Console, processes: list[Process]) -> None:
        """The demo ends with an error if one of `processes` does."""
        self._settings, self._console, self._processes = settings, console, processes
        self._client = Client(url, settings.admin_token or settings.token)

    def run(self, rate: int, duration: float | None, seed: int | None) -> None:
        self._wait(lambda: self._client.call("GET", "/readyz"))
        settings = self._settings
        # Few batches: with many small ones, readers of the in-memory broker fall behind.
        producer = kafka.producer(settings, linger_ms=100)
        try:
            ads = AdServer(
                self._client, lambda topic, event: producer.send(settings.topic(topic), event), seed
            )
            self._prepare(ads)
            self._play(ads, rate, time.monotonic() + (duration or math.inf))
            ads.deliver_clicks(math.inf)
            producer.flush(timeout=10)
        except kafka.KafkaError as error:
            raise UnavailableError(f"Kafka at {settings.kafka} takes no events: {error}") from None
        finally:
            kafka.close(producer)

    def _prepare(self, ads: AdServer) -> None:
        for campaign in CAMPAIGNS:
            if not ads.declare(campaign):
                self._console.print(
                    f"With no admin token, {campaign.name} runs undeclared, under the default policy."
                )
        # A worker is ready before it has joined its consumer group. Traffic sent then would be split evenly.
        first = CAMPAIGNS[0]

        def counted() -> int:
            return sum(arm["impressions"] for arm in ads.report(first).get("stats", {}).values())

        def has_counted() -> None:
            if ads.sent["impressions"] and counted() == before:
                where = f"{self._settings.topic('impressions')} on {self._settings.kafka}"
                raise UnavailableError(f"The worker counts no impressions. Does it read {where}?")

        before = counted()
        ads.show(first, 1, time.monotonic())
        self._wait(has_counted)

    def _play(self, ads: AdServer, rate: int, end: float) -> None:
        visitors = math.ceil(rate * STEP)
        with _display(self._console) as (draw, interval):
            redraw = time.monotonic() + interval
            while (now := time.monotonic()) < end:
                check(self._processes)
                try:
                    for campaign in CAMPAIGNS:
                        ads.show(campaign, visitors, now)
                    if now >= redraw:
                        redraw = now + interval
                        draw(dashboard(ads))
                except UnavailableError as error:
                    self._console.print(Text(f"{error}; trying again", "red"))
                    time.sleep(1)
                ads.deliver_clicks(now)
                time.sleep(max(0, now + visitors / rate - time.monotonic()))
            draw(dashboard(ads))

    def _wait(self, attempt: Callable[[], object]) -> None:
        for trial in Retrying(
            retry=retry_if_exception_type(UnavailableError),
            stop=stop_after_delay(PATIENCE),
            wait=wait_fixed(0.1),
            reraise=True,
        ):
            check(self._processes)
            with trial:
                attempt()


@contextlib.contextmanager
def _display(console: Console) -> Iterator[tuple[Callable[[RenderableType], None], float]]:
    """How to draw the table, and how often: in place on a terminal, else one below the other."""
    if console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            yield (lambda table: live.update(table, refresh=True)), 0.25
    else:
        yield console.print, 10
