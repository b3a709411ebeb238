"""A broker with a provider's rules: a cap on `max.message.bytes`, and sessions of ten seconds or more."""

import json
import subprocess
import threading

import pytest
from structlog.testing import capture_logs

from tests.faults.rig import ask
from tests.support import eventually
from worker import kafka
from worker.errors import UnavailableError
from worker.sandbox.programs import find_program, kafka_jars
from worker.sandbox.servers import Kafka
from worker.telemetry.board import Board, Slot

POLICY = """
public class Cap implements org.apache.kafka.server.policy.CreateTopicPolicy {
    public void configure(java.util.Map<String, ?> configs) {}
    public void close() {}
    public void validate(RequestMetadata topic) {
        if (Integer.parseInt(topic.configs().getOrDefault("max.message.bytes", "0")) > 8 << 20)
            throw new org.apache.kafka.common.errors.PolicyViolationException("max.message.bytes is capped");
    }
}
"""
EVENT = {"experiment": "home", "arm": "a"}


def refusals(site, *args):
    done = site.run("check", *args, check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    return "\n".join(line for line in done.stdout.splitlines() if line.startswith("MEND"))


def test_a_broker_with_a_providers_rules_serves_and_check_names_what_would_not(make_site, own, tmp_path):
    """One test, because each start of a broker is slow."""
    (tmp_path / "Cap.java").write_text(POLICY)
    jars = kafka_jars() / "*"
    subprocess.run(
        [find_program("javac", "maven"), "-proc:none", "-cp", jars, tmp_path / "Cap.java"], check=True
    )
    broker = Kafka({"create.topic.policy.class.name": "Cap", "group.min.session.timeout.ms": 10_000})
    broker.command = [f"{jars}:{tmp_path}" if word == jars else word for word in broker.command]
    broker._format = [f"{jars}:{tmp_path}" if word == jars else word for word in broker._format]
    site = make_site(own(broker).address)

    worker = site.serve(wait=False).wait_ready("/healthz")
    site.send("impressions", EVENT)
    eventually(lambda: worker.counts("home"), {"a": (1, 0)}, timeout=30, ignoring=[OSError])
    ask(site, "capped")
    log = worker.log
    assert "with a session timeout of 10 s" in site.run("check").stdout
    assert worker.log == log  # asking to join has disturbed no group

    unmade = make_site(broker.address)
    found = refusals(unmade, "--replication-factor=3", "--kafka-option=session.timeout.ms=7000")
    assert "--replication-factor" in found
    assert "only 1 broker" in found
    assert "--kafka-option session.timeout.ms" in found
    assert not [name for name in site.admin.list_topics() if unmade.settings.namespace in name]


def test_the_options_that_a_provider_asks_for_reach_every_client(make_site):
    options = "request.timeout.ms=60000 max.request.size=20000 connections.max.idle.ms=180000 client.id=ads"
    site = make_site(kafka_option=options)
    site.create_topic("dead-letters", configs={"max.message.bytes": "10000"})
    worker = site.serve()
    site.send("impressions", b"?" * 15_000, b"?" * 50_000, EVENT, partition=0)
    eventually(lambda: worker.counts("home"), {"a": (1, 0)}, timeout=30)
    assert [dict(each.headers)["truncated_from"] for each in site.read("dead-letters")] in (
        [b"15000", b"50000"],
        [b"50000", b"15000"],
    )
    site.send("requests", [{"experiment": "home"}] * 1000)
    (answer,) = eventually(lambda: site.read("decisions"))
    assert json.loads(answer.value)["error"]["code"] == "too_large"
    (group,) = site.admin.describe_groups([site.settings.namespace]).values()
    assert {member["client_id"] for member in group["members"]} == {"ads"}


def test_bad_options_and_topics_are_refused_with_their_cause(site):
    for option, words in [
        ("enable.auto.commit=true", "is not one of batch.size"),
        ("session.timeout.ms=soon", "not a whole number"),
        ("hunter2", "KEY=VALUE"),
    ]:
        said = site.run("check", "--kafka-option", option, check=False).stderr
        assert words in said
        assert "hunter2" not in said
    site.create_topic("decisions", configs={"cleanup.policy": "compact"})
    found = refusals(site, "--kafka-option=client.id=a", "--kafka-option=heartbeat.interval.ms=9000")
    assert "cleanup.policy is compact" in found
    assert "Heartbeat interval must be lower" in found


@pytest.mark.parametrize(
    ("error", "event", "kafka_up"),
    [
        (kafka.KafkaError("gone"), "Waiting for Kafka", 0),
        (UnavailableError("Redis at here: gone"), "Waiting for a server", 1),
        (KeyError("gone"), "Starting again after an unexpected error", 1),
    ],
)
def test_only_kafkas_failures_are_told_as_kafkas(error, event, kafka_up):
    slot, stop = Slot(Board(1), 0), threading.Event()
    slot["kafka_up"] = 1

    def session():
        stop.set()
        raise error

    with capture_logs() as lines:
        kafka.keep_running(session, stop, slot, ("kafka_up", 0), only_for_kafka=True)
    assert [(line["event"], "gone" in line["cause"]) for line in lines] == [(event, True)]
    assert slot["kafka_up"] == kafka_up
