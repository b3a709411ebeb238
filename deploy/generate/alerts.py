"""The recording rules and the alerts. Each alert has an entry in docs/runbook.md."""

from dataclasses import dataclass
from typing import Any, Literal

from deploy.generate.promql import Queries
from worker.telemetry import catalogue as metrics
from worker.telemetry.catalogue import ARMS, COUNTERS, PROCESSES, REDIS_MEMORY

# The Helm chart puts its release's own job in place of this matcher.
_JOB = 'job=~".+"'
_q = Queries(_JOB, "5m")
RECORDS: dict[str, str] = {}


def _record(name: str, query: str) -> str:
    """For alerts that look back hours: one series is cheap to read, and outlives the replicas."""
    RECORDS[name] = query
    return f"{name}{{{_JOB}}}"


_replicas = _record("job:bandit_replicas:count", f"count by (job) ({_q.series(metrics.SNAPSHOT)})")
_selecting = _record("job:bandit_selecting:sum", f"sum by (job) ({_q.series(metrics.SELECTING)})")
_skipped = _record("job:bandit_skipped_offsets:sum", _q.value(COUNTERS["skipped"]))
_rewards = _record("job_experiment:bandit_reward:sum", _q.value(ARMS["reward_sum"], "experiment"))
_regret = _record("job_experiment:bandit_regret_lower:sum", _q.value(metrics.REGRET["lower"], "experiment"))
_shown = _record("job_experiment:bandit_impressions:rate5m", _q.rate(ARMS["impressions"], "experiment"))
_chosen = _record("job_experiment:bandit_selections:rate5m", _q.rate(ARMS["selections"], "experiment"))
_was_there = f"last_over_time({_replicas}[1d])"
_lag, _events = _q.value(metrics.LAG), _q.rate(COUNTERS["events"])
_hourly = Queries(_JOB, "1h")


@dataclass(frozen=True)
class Alert:
    name: str
    severity: Literal["critical", "warning", "info"]
    wait: str
    summary: str
    # Queries and their comparisons, which must all hold. The first gives the alert's value and labels.
    conditions: dict[str, str]

    def rule(self) -> dict[str, Any]:
        return {
            "alert": self.name,
            "expr": " and ".join(f"({query}) {test}" for query, test in self.conditions.items()),
            "for": self.wait,
            "labels": {"severity": self.severity},
            "annotations": {"summary": self.summary, "runbook_url": f"docs/runbook.md#{self.name.lower()}"},
        }


ALERTS = [
    Alert(
        "BanditDown",
        "critical",
        "2m",
        "No replica answers a scrape.",
        {f"{_replicas} or 0 * {_was_there} or 0 * absent_over_time({_replicas}[1d])": "== 0"},
    ),
    Alert(
        "BanditSelectionDown",
        "critical",
        "2m",
        "No replica with the select role answers a scrape.",
        {_selecting: "== 0", f"max_over_time({_selecting}[1d])": "> 0"},
    ),
    Alert(
        "BanditReplicaDown",
        "warning",
        "10m",
        "{{ $labels.instance }} does not answer scrapes.",
        {f"max by (job, instance) (up{{{_JOB}}}) and on (job) {_was_there}": "== 0"},
    ),
    Alert(
        "BanditKafkaUnreachable",
        "critical",
        "5m",
        "{{ $labels.instance }} cannot reach Kafka.",
        {_q.value(PROCESSES["kafka_up"], "instance"): "== 0"},
    ),
    Alert(
        "BanditIngestStuck",
        "critical",
        "5m",
        "{{ $value | humanize }} records wait in Kafka, and none is being read.",
        {_lag: "> 0", _events: "== 0"},
    ),
    Alert(
        "BanditIngestBehind",
        "warning",
        "15m",
        "The slowest partition is {{ $value | humanizeDuration }} behind.",
        {f"min by (job) ({_q.age(metrics.WATERMARK)})": "> 300", _lag: "> 0"},
    ),
    Alert(
        "BanditSnapshotStale",
        "critical",
        "5m",
        "The snapshot of {{ $labels.instance }} is {{ $value | humanizeDuration }} old.",
        {_q.age(metrics.SNAPSHOT): "> 60"},
    ),
    Alert(
        "BanditRewardsStopped",
        "warning",
        "5m",
        "{{ $labels.experiment }} has had impressions but no reward for 30 minutes.",
        {
            f"changes({_rewards}[30m])": "== 0",
            # At least how many rewards those impressions should have brought, going by the last day.
            f"changes({_rewards}[1d]) * sum_over_time({_shown}[30m]) / sum_over_time({_shown}[1d])": "> 10",
        },
    ),
    Alert(
        "BanditSelectionsNotShown",
        "warning",
        "30m",
        "{{ $value | humanizePercentage }} of the selections of {{ $labels.experiment }} become impressions.",
        {f"{_shown} / {_chosen}": "< 0.01", _chosen: "> 1"},
    ),
    Alert(
        "BanditManyRejects",
        "warning",
        "15m",
        "{{ $value | humanizePercentage }} of events go to the dead letters.",
        {f"{_q.rate(metrics.REJECTED)} / {_events}": "> 0.01"},
    ),
    Alert(
        "BanditManyUnmatchedRewards",
        "warning",
        "30m",
        "{{ $value | humanizePercentage }} of rewards find no impression.",
        {
            f"{_hourly.rate(COUNTERS['unmatched'])} / {_hourly.rate(COUNTERS['rewards'])}": "> 0.2",
            f"3600 * {_hourly.rate(COUNTERS['rewards'])}": "> 100",
        },
    ),
    Alert(
        "BanditOffsetsSkipped",
        "critical",
        "0m",
        "Kafka dropped {{ $value | humanize }} records before they were read.",
        # Not `increase`: offsets are skipped when a worker comes back, before its first scrape.
        {f"{_skipped} - (last_over_time({_skipped}[30d] offset 1h) or 0 * {_skipped})": "> 0"},
    ),
    Alert(
        "BanditSettingsDiffer",
        "warning",
        "15m",
        "Ingest replicas differ in {{ $labels.setting }}, so counts depend on which one reads an event.",
        {f"max by (job, setting) ({_q.series(metrics.SETTINGS_DIFFER)})": "> 0"},
    ),
    Alert(
        "BanditExperimentsAtRisk",
        "warning",
        "10m",
        "Changes to experiments are not safe in Kafka ({{ $labels.reason }}), and can be lost with Redis.",
        {f"max by (job, reason) ({_q.series(metrics.AT_RISK)})": "> 0"},
    ),
    Alert(
        "BanditRedisNearlyFull",
        "warning",
        "5m",
        "Redis uses {{ $value | humanizePercentage }} of its maxmemory.",
        {f"{_q.value(REDIS_MEMORY['redis_used'])} / ({_q.value(REDIS_MEMORY['redis_max'])} > 0)": "> 0.85"},
    ),
    Alert(
        "BanditRegretGrowing",
        "info",
        "6h",
        "Exploring costs {{ $labels.experiment }} {{ $value | humanizePercentage }} of what it earns.",
        {f"delta({_regret}[6h]) / abs(delta({_rewards}[6h]))": "> 0.2"},
    ),
]


def rules() -> dict[str, Any]:
    """One group, so that the alerts see what was recorded in the same evaluation."""
    records = [{"record": name, "expr": query} for name, query in RECORDS.items()]
    return {"groups": [{"name": "bandit-worker", "rules": records + [alert.rule() for alert in ALERTS]}]}
