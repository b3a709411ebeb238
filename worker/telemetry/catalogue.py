"""Every metric, once. The docs' table and the dashboards are checked against this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from prometheus_client import Metric as Family
from prometheus_client.samples import Sample

Kind = Literal["counter", "gauge", "histogram", "untyped"]
Series = tuple[tuple[str, ...], float]  # label values, and the value


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Kind
    # "store": every replica gives the same value, so take the `max`. "replica": each gives its own.
    scope: Literal["store", "replica"]
    labels: tuple[str, ...]
    help: str

    def family(self, series: Iterable[Series]) -> Family:
        family = Family(self.name.removesuffix("_total"), self.help, self.kind)
        family.samples = [
            Sample(self.name, dict(zip(self.labels, labels, strict=True)), value) for labels, value in series
        ]
        return family


CATALOGUE: list[Metric] = []


def _metric(scope: Literal["store", "replica"], name: str, help: str, *labels: str) -> Metric:
    # Prometheus keeps `_sum` for histograms and summaries: its linter refuses a gauge of that name.
    kind: Kind = "untyped" if name.endswith("_sum") else "gauge"
    if name.endswith(("_total", "_duration_seconds")):
        kind = "counter" if name.endswith("_total") else "histogram"
    CATALOGUE.append(metric := Metric(f"bandit_{name}", kind, scope, labels, help))
    return metric


def _of_arm(name: str, help: str) -> Metric:
    return _metric("store", name, help, "experiment", "arm")


def _of_experiment(name: str, help: str) -> Metric:
    return _metric("store", name, help, "experiment")


# By the field of `ArmStats`.
ARMS = {
    "selections": _of_arm("selections_total", "Times the arm was chosen."),
    "impressions": _of_arm("impressions_total", "Impressions counted."),
    "reward_sum": _of_arm("reward_sum", "Sum of the rewards counted."),
    "mean": _of_arm("arm_mean", "Reward per impression."),
    "lower": _of_arm("arm_mean_lower", "Lower end of the mean's 95% interval."),
    "upper": _of_arm("arm_mean_upper", "Upper end of the mean's 95% interval."),
    "bound": _of_arm("arm_bound", "The policy's upper bound; absent while the arm is untried."),
    "chance_best": _of_arm("arm_chance_best", "Chance that the arm has the highest mean."),
}
WINNER = _of_arm("arm_winner", "1 for an arm shown to beat every other; absent for the rest.")
PAUSED = _of_arm("arm_paused", "1 for a paused arm; absent for the rest.")
HAS_WINNER = _of_experiment("has_winner", "1 once a winner can safely be named.")
# By the field of an interval.
REGRET = {
    "estimate": _of_experiment(
        "regret_estimate", "Estimated reward lost by not always showing the best arm."
    ),
    "lower": _of_experiment("regret_lower", "Lower end of the regret's 95% interval."),
    "upper": _of_experiment("regret_upper", "Upper end of the regret's 95% interval."),
}
LIFT = {
    "estimate": _of_experiment("lift_estimate", "The bandit's mean reward less the holdout's."),
    "lower": _of_experiment("lift_lower", "Lower end of the lift's 95% interval."),
    "upper": _of_experiment("lift_upper", "Upper end of the lift's 95% interval."),
}
RELATIVE_LIFT = _of_experiment("lift_ratio", "The lift over the holdout's mean; 0.25 is a quarter more.")
OMITTED = _metric("store", "scrape_omitted_arms", "Arms left out of the scrape by --max-scrape-arms.")

REJECTED = _metric("store", "events_rejected_total", "Events sent to the dead letters.", "reason")
# By the field of the store's `counters` hash.
COUNTERS = {
    "events": _metric(
        "store", "events_read_total", "Events read from the event topics, whatever became of them."
    ),
    "rewards": _metric("store", "rewards_read_total", "Reward events read, whatever became of them."),
    "ignored": _metric(
        "store", "events_ignored_total", "Events of a type that is neither impression nor reward."
    ),
    "duplicates": _metric(
        "store", "duplicates_total", "Impressions and rewards reported again for a decision."
    ),
    "conflicts": _metric(
        "store", "conflicts_total", "Impressions that named another arm than the first did."
    ),
    "unmatched": _metric(
        "store", "unmatched_rewards_total", "Rewards whose window closed with no impression."
    ),
    "waiting": _metric("store", "unmatched_rewards_waiting", "Rewards that still wait for their impression."),
    "skipped": _metric("store", "skipped_offsets_total", "Offsets that Kafka dropped before they were read."),
    "unsegmented": _metric(
        "store", "events_unsegmented_total", "Events counted without their segment, past a cap."
    ),
    "forgotten": _metric(
        "store", "events_forgotten_total", "Events passed over because their arm was forgotten."
    ),
    "commits": _metric("store", "commits_total", "Transactions that counted events."),
    "retries": _metric(
        "store",
        "commit_retries_total",
        "Such transactions that failed or were in doubt, and were tried again.",
    ),
    "uncounted": _metric("store", "selections_dropped_total", "Selections that a cap kept out of the store."),
}
JOIN_ENTRIES = _metric("store", "join_decisions", "Decisions held in the join state.")
WATERMARK = _metric(
    "store", "watermark_timestamp_seconds", "The time that the slowest partition has reached."
)
LAG = _metric("store", "consumer_lag_records", "Records in Kafka past Redis's offsets.", "topic")
# By the column of the board.
REDIS_MEMORY = {
    "redis_used": _metric("store", "redis_memory_used_bytes", "Memory in use on the fullest Redis primary."),
    "redis_max": _metric("store", "redis_memory_max_bytes", "That primary's maxmemory; 0 if it has none."),
}

SNAPSHOT = _metric("replica", "snapshot_timestamp_seconds", "When the snapshot was last known to be current.")
REBUILDING = _metric(
    "replica", "store_rebuilding", "1 while Redis has lost writes and ingest reads them again."
)
SELECTING = _metric("replica", "selecting", "1 if the replica has the select role.")
REDIS_UP = _metric("replica", "redis_up", "1 if Redis answered the last look.")
LATENCY = _metric(
    "replica", "selection_duration_seconds", "Time to answer a call, or a poll's requests.", "door"
)
REFUSED = _metric("replica", "requests_refused_total", "Requests that got an error object.", "code")
SETTINGS_DIFFER = _metric(
    "replica", "settings_differ", "1 if the running ingest replicas differ in this setting.", "setting"
)
AT_RISK = _metric(
    "replica",
    "experiments_at_risk",
    "1 if changes to experiments are not safe in Kafka, for this reason.",
    "reason",
)
# By the column of the board.
PROCESSES = {
    "kafka_up": _metric("replica", "kafka_up", "1 if Kafka answered the last look."),
    "ingest_blocked": _metric("replica", "ingest_blocked", "Ingest processes that wait for Kafka or Redis."),
    "responder_blocked": _metric(
        "replica", "responder_blocked", "Processes that cannot answer the requests topic."
    ),
    "consumer_rebuilds": _metric(
        "replica", "consumer_rebuilds_total", "Consumers built anew because they stalled."
    ),
    "process_restarts": _metric(
        "replica", "process_restarts_total", "Processes that died or hung and were replaced."
    ),
    "requests_expired": _metric(
        "replica", "requests_expired_total", "Records on the requests topic too old to answer."
    ),
}
