"""The metrics, from the snapshot and the board. Any process gives the same, since none counts for itself."""

import asyncio
from collections.abc import Iterator
from itertools import accumulate, islice

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client import Metric as Family
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from worker.schema.batch import REASONS
from worker.schema.reports import ArmStats, Report
from worker.schema.requests import STATUSES
from worker.schema.store_settings import Reading
from worker.serving.report import Figures
from worker.serving.snapshot import Snapshot
from worker.telemetry import catalogue
from worker.telemetry.board import DOORS, LATENCY_BOUNDS, Board


class _Families(Collector):
    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> list[Family]:
        return self._families


class Scraper:
    def __init__(self, snapshot: Snapshot, board: Board) -> None:
        self._snapshot, self._board = snapshot, board
        self._reports: dict[str, tuple[int, Report]] = {}

    async def scrape(self) -> bytes:
        await self._snapshot.freshen()
        health, reports, changed = list(self.health()), {}, []
        for experiment in self._snapshot.experiments():
            kept = self._reports.get(experiment.name)
            if kept and kept[0] == experiment.version:
                reports[experiment.name] = kept
            else:
                changed.append((experiment.version, Figures.of(experiment)))
                await asyncio.sleep(0)

        def render() -> bytes:
            self._reports = reports | {
                figures.name: (version, figures.report()) for version, figures in changed
            }
            ordered = [report for _, (_, report) in sorted(self._reports.items())]
            registry = CollectorRegistry()
            registry.register(_Families([*self._of_experiments(ordered), *health]))
            return generate_latest(registry)

        return await asyncio.to_thread(render)

    def _of_experiments(self, reports: list[Report]) -> Iterator[Family]:
        arms = list(islice(_arms_by_right(reports), self._snapshot.store.settings.max_scrape_arms))
        yield catalogue.OMITTED.family([((), sum(len(report.stats) for report in reports) - len(arms))])
        for field, metric in catalogue.ARMS.items():
            values = ((labels, getattr(stats, field)) for labels, stats in arms)
            yield metric.family(series for series in values if series[1] is not None)
        yield catalogue.PAUSED.family((labels, 1) for labels, stats in arms if stats.paused)
        yield catalogue.WINNER.family(
            ((each.name, each.verdict.winner), 1) for each in reports if each.verdict.winner
        )
        yield catalogue.HAS_WINNER.family(((each.name,), each.verdict.winner is not None) for each in reports)
        for field, metric in catalogue.REGRET.items():
            yield metric.family(((each.name,), getattr(each.regret, field)) for each in reports)
        lifts = [((each.name,), each.lift) for each in reports if each.lift]
        for field, metric in catalogue.LIFT.items():
            yield metric.family((labels, getattr(lift, field)) for labels, lift in lifts)
        yield catalogue.RELATIVE_LIFT.family(
            (labels, lift.relative.estimate) for labels, lift in lifts if lift.relative
        )

    def health(self) -> Iterator[Family]:
        """The metrics that are not of one experiment."""
        snapshot, board, parts = self._snapshot, self._board, self._snapshot.parts
        statuses, settings = [part.follower.status for part in parts], snapshot.store.settings

        def counted(name: str) -> int:
            return sum(int(status.counters.get(name, 0)) for status in statuses)

        yield catalogue.REJECTED.family(((reason,), counted(f"rejected:{reason}")) for reason in REASONS)
        yield catalogue.REFUSED.family(((code,), board.total(f"refused:{code}")) for code in STATUSES)
        yield catalogue.SETTINGS_DIFFER.family(
            ((name,), min(board.total(f"differs:{name}"), 1.0)) for name in Reading.__struct_fields__
        )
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
            catalogue.REBUILDING: any(part.follower.is_rebuilding for part in parts),
            catalogue.SELECTING: "select" in settings.roles,
            catalogue.REDIS_UP: all(part.is_up for part in parts),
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


def _arms_by_right(reports: list[Report]) -> Iterator[tuple[tuple[str, str], ArmStats]]:
    """Declared arms first, so that a flood of others cannot push them out of the scrape."""
    for report in reports:
        yield from (((report.name, arm), report.stats[arm]) for arm in report.arms)
    for report in sorted(reports, key=lambda report: len(report.stats)):
        others = islice(report.stats.items(), len(report.arms), None)
        yield from (((report.name, arm), stats) for arm, stats in others)
