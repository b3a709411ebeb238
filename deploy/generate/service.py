"""The dashboard of the pipeline: is it up, is it keeping up, and is what it reads sound?"""

from grafana_foundation_sdk.builders import stat
from grafana_foundation_sdk.models.dashboard import Dashboard, ValueMap, ValueMappingResult

from deploy.generate.panels import QUERIES as _q
from deploy.generate.panels import board, figure, finish, graph
from worker.telemetry import catalogue as metrics
from worker.telemetry.catalogue import ARMS, COUNTERS, LATENCY, PROCESSES, REDIS_MEMORY, Metric

_BEHIND = f"min by (job) ({_q.age(metrics.WATERMARK)})"


def freshness() -> stat.Panel:
    return figure(
        "Freshness",
        "How far behind selection is: the slowest partition's delay, or the oldest snapshot's age.",
        "s",
        {"behind": f"max({_BEHIND} or {_q.age(metrics.SNAPSHOT)})"},
        *("green", 60, "orange", 300, "red"),
    )


def _reach(server: str, up: Metric) -> stat.Panel:
    words = {"0": ValueMappingResult("Unreachable"), "1": ValueMappingResult("Up")}
    about = f"Whether every replica reaches {server}. Selection goes on without it."
    return figure(server, about, "none", {server: f"min({_q.series(up)})"}, "red", 1, "green").mappings(
        [ValueMap(words)]
    )


def _rates(**counters: Metric) -> dict[str, str]:
    return {name.replace("_", " "): _q.rate(metric) for name, metric in counters.items()}


def dashboard() -> Dashboard:
    buckets = _q.rate(LATENCY, "door", "le", suffix="_bucket")
    replicas = f"count({_q.series(metrics.SNAPSHOT)}) or vector(0)"
    figures = [
        figure("Replicas", "Those that answer a scrape.", "none", {"replicas": replicas}, "red", 1, "green"),
        _reach("Kafka", PROCESSES["kafka_up"]),
        _reach("Redis", metrics.REDIS_UP),
        freshness(),
        figure("Events read", COUNTERS["events"].help, "short", {"events": _q.value(COUNTERS["events"])}),
        figure(
            "Skipped offsets",
            f"{COUNTERS['skipped'].help} Their events are missing from the counts.",
            "short",
            {"skipped": _q.value(COUNTERS["skipped"])},
            *("green", 1, "red"),
        ),
    ]
    graphs = [
        graph(
            "Events a second",
            "All events read from Kafka, and the rewards among them.",
            "cps",
            _rates(all=COUNTERS["events"], rewards=COUNTERS["rewards"], other_types=COUNTERS["ignored"]),
        ),
        graph("Lag", metrics.LAG.help, "short", {"{{topic}}": _q.value(metrics.LAG, "topic")}),
        graph(
            "Freshness by stage",
            "How far the slowest partition is behind the present, and the age of each replica's snapshot.",
            "s",
            {"ingest": _BEHIND, "snapshot of {{instance}}": _q.age(metrics.SNAPSHOT)},
        ),
        graph(
            "Selections a second",
            "By experiment, over all replicas.",
            "cps",
            {"{{experiment}}": f"topk(20, {_q.rate(ARMS['selections'], 'experiment')})"},
        ),
        graph(
            "Selection latency",
            f"{LATENCY.help} Measured inside the worker, over all replicas.",
            "s",
            {f"{{{{door}}}} p{p}": f"histogram_quantile({p / 100}, {buckets}) >= 0" for p in (50, 99)},
        ),
        graph(
            "Refused requests",
            "By error code; `expired` ones waited too long on the requests topic.",
            "cps",
            {"{{code}}": _q.rate(metrics.REFUSED, "code"), **_rates(expired=PROCESSES["requests_expired"])},
        ),
        graph(
            "Rejects by reason",
            metrics.REJECTED.help,
            "cps",
            {"{{reason}}": _q.rate(metrics.REJECTED, "reason")},
        ),
        graph(
            "Duplicates",
            "Events reported again, and impressions that named a second arm. Neither counts twice.",
            "cps",
            _rates(duplicates=COUNTERS["duplicates"], conflicts=COUNTERS["conflicts"]),
        ),
        graph(
            "Unmatched rewards",
            "Rewards that wait for their impression, and all whose window has closed without one.",
            "short",
            {"waiting": _q.value(COUNTERS["waiting"]), "given up": _q.value(COUNTERS["unmatched"])},
        ),
        graph(
            "Redis memory",
            "On the fullest primary. At its maxmemory, ingest waits.",
            "bytes",
            {
                "used": _q.value(REDIS_MEMORY["redis_used"]),
                "maxmemory": f"{_q.value(REDIS_MEMORY['redis_max'])} > 0",
            },
        ),
        graph(
            "Join state",
            f"{metrics.JOIN_ENTRIES.help} They take most of Redis's memory.",
            "short",
            {"decisions": _q.value(metrics.JOIN_ENTRIES)},
        ),
        graph(
            "Trouble",
            "All 0 in a healthy installation.",
            "short",
            {
                "blocked ingest processes": _q.value(PROCESSES["ingest_blocked"]),
                "blocked responders": _q.value(PROCESSES["responder_blocked"]),
                "replicas awaiting a rebuild": _q.value(metrics.REBUILDING),
                "consumer rebuilds a minute": f"60 * {_q.rate(PROCESSES['consumer_rebuilds'])}",
                "process restarts a minute": f"60 * {_q.rate(PROCESSES['process_restarts'])}",
                "arms left out of the scrape": _q.value(metrics.OMITTED),
            },
        ),
    ]
    return finish(board("Service", "1h"), [*figures, *(panel.min(0) for panel in graphs)])
