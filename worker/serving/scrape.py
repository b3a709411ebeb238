"""The metrics, from the snapshot and the board. Any process gives the same, since none counts for itself."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client import Metric as Family
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from worker.schema.batch import REASONS
from worker.schema.requests import STATUSES
from worker.schema.store_settings import Reading
from worker.serving.experiment import Experiment
from worker.serving.report import Figures
from worker.serving.snapshot import Snapshot
from worker.telemetry import catalogue
from worker.telemetry.board import DOORS, LATENCY_BOUNDS, RISKS, Board


class _Families(Collector):
    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> list[Family]:
        return self._families


def _text(families: list[Family]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Families(families))
    return generate_latest(registry)


class _Scraped(NamedTuple):
    figures: Figures
    undeclared: list[int]  # the undeclared arms that are not idle, as places in `figures.arms`


class Scraper:
    def __init__(self, snapshot: Snapshot, board: Board) -> None:
        self._snapshot, self._board = snapshot, board
        # Those of the last scrape, with the version that they are of.
        self._figures: dict[Experiment, tuple[int, Figures]] = {}

    async def scrape(self) -> bytes:
        """Undeclared arms and experiments that are idle are left out."""
        await self._snapshot.freshen()
        health, now, scraped, kept = list(self.health()), self._snapshot.clock(), [], {}
        for experiment in self._snapshot.experiments():
            await asyncio.sleep(0)
            if not experiment.record.definition and not experiment.tally.active_arms(now).any():
                continue
            known = self._figures.get(experiment)
            if not known or known[0] != experiment.version:
                known = experiment.version, Figures(experiment)
            _, figures = kept[experiment] = known
            undeclared = figures.places[figures.declared :]
            if len(undeclared):
                undeclared = figures.declared + np.flatnonzero(experiment.tally.active_arms(now)[undeclared])
            scraped.append(_Scraped(figures, undeclared.tolist()))
        self._figures = kept
        return await asyncio.to_thread(self._render, scraped, health)

    def _render(self, scraped: list[_Scraped], health: list[Family]) -> bytes:
        arms = list(_arms_by_right(scraped, self._snapshot.store.settings.max_scrape_arms))
        wanted = sum(figures.declared + len(undeclared) for figures, undeclared in scraped)
        omitted = catalogue.OMITTED.family([((), wanted - sum(len(places) for _, places in arms))])
        families = [omitted, *_of_experiments([each.figures for each in scraped]), *health]
        return b"".join([*_of_arms(arms), _text(families)])

    def health(self) -> Iterator[Family]:
        """The metrics that are not of one experiment."""
        snapshot, board, shards = self._snapshot, self._board, self._snapshot.shards
        statuses, settings = [shard.follower.status for shard in shards], snapshot.store.settings

        def counted(name: str) -> int:
            return sum(int(status.counters.get(name, 0)) for status in statuses)

        yield catalogue.REJECTED.family(((reason,), counted(f"rejected:{reason}")) for reason in REASONS)
        yield catalogue.REFUSED.family(((code,), board.total(f"refused:{code}")) for code in STATUSES)
        yield catalogue.SETTINGS_DIFFER.family(
            ((name,), min(board.total(f"differs:{name}"), 1.0)) for name in Reading.__struct_fields__
        )
        yield catalogue.AT_RISK.family(((risk,), board.total(f"at_risk:{risk}")) for risk in RISKS)
        lags = {(settings.topic(role),): board.total(f"lag:{role}") for role in ("impressions", "rewards")}
        yield catalogue.LAG.family(lags.items())
        values = {
            **{metric: float(counted(name)) for name, metric in catalogue.COUNTERS.items()},
            **{
                metric: board.total(name)
                for name, metric in (catalogue.REDIS_MEMORY | catalogue.PROCESSES).items()
            },
            catalogue.JOIN_ENTRIES: sum(int(status.meta.get("join_decisions", 0)) for status in statuses),
            catalogue.WATERMARK: min(float(status.meta.get("watermark", 0)) for status in statuses),
            catalogue.SNAPSHOT: snapshot.read_at,
            catalogue.REBUILDING: any(shard.follower.is_rebuilding for shard in shards),
            catalogue.SELECTING: "select" in settings.roles,
            catalogue.REDIS_UP: all(shard.is_up for shard in shards),
        }
        for metric, value in values.items():
            yield metric.family([((), float(value))])
        latency = HistogramMetricFamily(
            catalogue.LATENCY.name, catalogue.LATENCY.help, labels=catalogue.LATENCY.labels
        )
        bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
        for door in DOORS:
            counts = accumulate(board.total(f"latency:{door}:{at}") for at in range(len(bounds)))
            latency.add_metric(
                [door], list(zip(bounds, counts, strict=True)), board.total(f"latency:{door}:sum")
            )
        yield latency


def _arms_by_right(scraped: list[_Scraped], room: int) -> Iterator[tuple[Figures, Sequence[int]]]:
    """Declared arms first, so that a flood of others cannot push them out of the scrape."""
    declared = [(each.figures, range(each.figures.declared)) for each in scraped]
    others = sorted(scraped, key=lambda each: each.figures.declared + len(each.undeclared))
    wanted: list[tuple[Figures, Sequence[int]]] = [*declared, *others]
    for figures, places in wanted:
        if shown := places[:room]:
            room -= len(shown)
            yield figures, shown


def _of_arms(arms: list[tuple[Figures, Sequence[int]]]) -> Iterator[bytes]:
    """The library writes the headings only: it would take most of a second over 10,000 arms' series."""
    labels = [
        f'{{arm="{_escaped(figures.arms[at])}",experiment="{_escaped(figures.name)}"}}'
        for figures, places in arms
        for at in places
    ]
    for field, metric in (catalogue.ARMS | {"paused": catalogue.PAUSED}).items():
        values = [figures.by_arm[field][at] for figures, places in arms for at in places]
        name, absent = metric.name, False if metric is catalogue.PAUSED else None
        series = zip(labels, values, strict=True)
        yield _text([metric.family([])])
        yield "".join(
            [f"{name}{of} {float(value)}\n" for of, value in series if value is not absent]
        ).encode()


def _escaped(label: str) -> str:
    return label.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def _of_experiments(figures: list[Figures]) -> Iterator[Family]:
    yield catalogue.WINNER.family(((each.name, each.winner), 1) for each in figures if each.winner)
    yield catalogue.HAS_WINNER.family(((each.name,), each.winner is not None) for each in figures)
    for field, metric in catalogue.REGRET.items():
        yield metric.family(((each.name,), getattr(each.regret, field)) for each in figures)
    lifts = [((each.name,), each.lift) for each in figures if each.lift]
    for field, metric in catalogue.LIFT.items():
        yield metric.family((labels, getattr(lift, field)) for labels, lift in lifts)
    yield catalogue.RELATIVE_LIFT.family(
        (labels, lift.relative.estimate) for labels, lift in lifts if lift.relative
    )
