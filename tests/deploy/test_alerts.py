"""Each alert under `promtool test rules`: two healthy replicas, with a few series changed."""

import json
import re
from typing import NamedTuple

import pytest

from deploy.generate.alerts import ALERTS
from tests.support.deploy import DEPLOY, ROOT, promtool


def steady(value, minutes=800):
    return f"{value}+0x{minutes}"


def rising(a_minute, minutes=800, start=0):
    return f"{start}+{a_minute}x{minutes}"


def rising_for(minutes, a_minute):
    return f"{rising(a_minute, minutes)} {steady(minutes * a_minute)}"


ARM = 'experiment="home",arm="blue"'
HEALTHY = {
    "up": steady(1),
    "kafka_up": steady(1),
    "selecting": steady(1),
    "snapshot_timestamp_seconds": rising(60),
    "watermark_timestamp_seconds": rising(60),
    "consumer_lag_records": steady(20),
    "events_read_total": rising(6600),
    "rewards_read_total": rising(600),
    "events_rejected_total": steady(0),
    "unmatched_rewards_total": steady(0),
    "skipped_offsets_total": steady(0),
    "settings_differ": steady(0),
    "experiments_at_risk": steady(0),
    "redis_memory_used_bytes": steady(100),
    "redis_memory_max_bytes": steady(1000),
    "selections_total": rising(6000),
    "impressions_total": rising(6000),
    "reward_sum": rising(600),
    "regret_lower": steady(50),
}
LABELS = dict.fromkeys(("selections_total", "impressions_total", "reward_sum"), ARM) | {
    "regret_lower": 'experiment="home"',
    "settings_differ": 'setting="mapping"',
    "experiments_at_risk": 'reason="not_owner"',
}


def ending(minute, replica=""):
    """A replica, or all, is gone after that minute."""
    return {
        f"{replica}{name}": re.sub(r"x\d+", f"x{minute} stale", values) for name, values in HEALTHY.items()
    }


class Case(NamedTuple):
    """Changes are keyed by `metric`, or by `replica:metric`."""

    minute: int
    labels: dict
    summary: str
    fires: dict
    quiet: list


HOME, B = {"experiment": "home"}, {"instance": "b"}
CASES = {
    "BanditDown": Case(20, {}, "No replica answers a scrape.", ending(10), [ending(10, "b:")]),
    "BanditSelectionDown": Case(
        20,
        {},
        "No replica with the select role answers a scrape.",
        {"a:selecting": steady(0)} | ending(10, "b:"),
        [ending(10, "b:"), {"selecting": steady(0)}],
    ),
    "BanditReplicaDown": Case(
        30,
        B,
        "b does not answer scrapes.",
        {"b:up": f"1 {steady(0)}"},
        [{"b:up": f"{steady(1, 25)} {steady(0)}"}],
    ),
    "BanditKafkaUnreachable": Case(
        10, B, "b cannot reach Kafka.", {"b:kafka_up": steady(0)}, [{"kafka_up": "1 1 1 1 1 1 1 1 0 0 0"}]
    ),
    "BanditIngestStuck": Case(
        25,
        {},
        "20 records wait in Kafka, and none is being read.",
        {"events_read_total": rising_for(10, 6600)},
        [
            {"events_read_total": steady(5), "consumer_lag_records": steady(0)},  # idle
            {"b:events_read_total": steady(5), "b:snapshot_timestamp_seconds": steady(1)},  # b has lost Redis
        ],
    ),
    "BanditIngestBehind": Case(
        40,
        {},
        "The slowest partition is 20m 0s behind.",
        {"watermark_timestamp_seconds": rising(30)},
        [{"watermark_timestamp_seconds": rising(59)}, {"b:watermark_timestamp_seconds": steady(1)}],
    ),
    "BanditSnapshotStale": Case(
        20,
        B,
        "The snapshot of b is 10m 0s old.",
        {"b:snapshot_timestamp_seconds": rising_for(10, 60)},
        [{"b:snapshot_timestamp_seconds": rising_for(17, 60)}],
    ),
    "BanditRewardsStopped": Case(
        120,
        HOME,
        "home has had impressions but no reward for 30 minutes.",
        {"reward_sum": rising_for(80, 600)},
        [
            {"reward_sum": rising_for(80, 600), "impressions_total": rising_for(80, 6000)},  # it has ended
            {"reward_sum": rising_for(3, 1)},  # rewards were always rare
        ],
    ),
    "BanditSelectionsNotShown": Case(
        60,
        HOME,
        "0% of the selections of home become impressions.",
        {"impressions_total": steady(0)},
        [{"impressions_total": rising(300)}, {"impressions_total": steady(0), "selections_total": rising(1)}],
    ),
    "BanditManyRejects": Case(
        30,
        {},
        "10% of events go to the dead letters.",
        {"events_rejected_total": rising(660)},
        [{"events_rejected_total": rising(50)}],  # over 1% only if both replicas were counted
    ),
    "BanditManyUnmatchedRewards": Case(
        100,
        {},
        "50% of rewards find no impression.",
        {"unmatched_rewards_total": rising(300)},
        [
            {"unmatched_rewards_total": rising(100)},
            {"unmatched_rewards_total": rising(1), "rewards_read_total": rising(1)},
        ],
    ),
    "BanditOffsetsSkipped": Case(
        200,
        {},
        "Kafka dropped 500 records before they were read.",
        {"skipped_offsets_total": f"7 7 _x190 {steady(507)}"},  # while no worker ran
        [{"skipped_offsets_total": f"7 7 _x190 {steady(7)}"}, {"skipped_offsets_total": f"0 {steady(500)}"}],
    ),
    "BanditSettingsDiffer": Case(
        20,
        {"setting": "mapping"},
        "Ingest replicas differ in mapping, so counts depend on which one reads an event.",
        {"settings_differ": steady(1)},
        [{"settings_differ": f"{steady(0, 8)} {steady(1, 5)} {steady(0)}"}],  # a change was rolled out
    ),
    "BanditExperimentsAtRisk": Case(
        15,
        {"reason": "not_owner"},
        "Changes to experiments are not safe in Kafka (not_owner), and can be lost with Redis.",
        {"b:experiments_at_risk": steady(1)},
        [{"experiments_at_risk": f"{steady(0, 8)} {steady(1, 5)} {steady(0)}"}],  # it was claimed soon
    ),
    "BanditRedisNearlyFull": Case(
        10,
        {},
        "Redis uses 90% of its maxmemory.",
        {"redis_memory_used_bytes": steady(900)},
        [{"redis_memory_used_bytes": steady(800)}, {"redis_memory_max_bytes": steady(0)}],
    ),
    "BanditRegretGrowing": Case(
        480,
        HOME,
        "Exploring costs home 50% of what it earns.",
        {"regret_lower": rising(300)},
        [{"regret_lower": rising_for(60, 300)}, {"regret_lower": rising(30)}],  # it has learnt; a holdout
    ),
}


def series(changes):
    """The installation `other` stays healthy, and the job `unrelated` is down."""
    yield {"series": 'up{job="unrelated",instance="a"}', "values": steady(0)}
    for job, replica, changed in (("ads", "a", changes), ("ads", "b", changes), ("other", "c", {})):
        for name, healthy in HEALTHY.items():
            labels = f'{{job="{job}",instance="{replica}",{LABELS.get(name, "")}}}'
            yield {
                "series": ("up" if name == "up" else f"bandit_{name}") + labels,
                "values": changed.get(f"{replica}:{name}", changed.get(name, healthy)),
            }


def check(folder, *tests):
    tests = [{"interval": "1m", **test} for test in tests]
    rules = [str(DEPLOY / "prometheus/rules.yml")]
    (folder / "test.yml").write_text(json.dumps({"rule_files": rules, "tests": tests}))
    promtool("test", "rules", folder / "test.yml")


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert.name)
def test_an_alert_fires_on_its_fault_and_not_on_what_resembles_it(alert, tmp_path):
    case, rule = CASES[alert.name], alert.rule()
    fired = {
        "exp_labels": {"job": "ads", **case.labels, **rule["labels"]},
        "exp_annotations": rule["annotations"] | {"summary": case.summary},
    }

    def expecting(changes, *alerts):
        expected = {"eval_time": f"{case.minute}m", "alertname": alert.name, "exp_alerts": alerts}
        return {"input_series": list(series(changes)), "alert_rule_test": [expected]}

    check(tmp_path, expecting(case.fires, fired), *map(expecting, case.quiet))


def test_a_worker_that_was_never_scraped_is_down(tmp_path):
    rule = ALERTS[0].rule()
    fired = {"exp_labels": rule["labels"], "exp_annotations": rule["annotations"]}
    expected = {"eval_time": "5m", "alertname": "BanditDown", "exp_alerts": [fired]}
    scrapes = {"series": 'up{job="ads",instance="a"}', "values": steady(0)}
    check(tmp_path, {"input_series": [scrapes], "alert_rule_test": [expected]})


def test_a_cut_a_restart_and_a_stale_replica_bend_no_figure(tmp_path):
    def recorded(changes, name, minute, *values):
        samples = [{"labels": "{}", "value": value} for value in values]
        query = f'round(sum(job_experiment:bandit_{name}{{job="ads"}}))'
        expected = {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}
        return {"input_series": list(series(changes)), "promql_expr_test": [expected]}

    cut = {"impressions_total": f"{rising(6000, 20)} {rising(6000, start=100_000)}"}
    restart = {"b:impressions_total": f"_x19 {rising(6000, start=19 * 6000)}"}
    stale = {"b:snapshot_timestamp_seconds": steady(1), "b:regret_lower": steady(999)}
    check(
        tmp_path,
        recorded(cut, "impressions:rate5m", 22),
        recorded(cut, "impressions:rate5m", 27, 100),
        recorded(restart, "impressions:rate5m", 21, 100),
        recorded(stale, "regret_lower:sum", 10, 50),
    )


def test_the_runbook_has_an_entry_for_each_alert_and_no_other():
    entries = re.findall(r"^## (Bandit\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert entries == [alert.name for alert in ALERTS]
