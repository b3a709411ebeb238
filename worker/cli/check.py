import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import get_args

import click

from worker import kafka
from worker.cli.options import flag, with_settings
from worker.errors import UnavailableError, UserError
from worker.schema.definitions import read_definitions
from worker.schema.events import read_mapping
from worker.schema.store_settings import disagreements
from worker.serving.access import Access
from worker.settings import Settings, Topic
from worker.store.connection import address, connect, memory, reaching
from worker.store.replicas import Replicas
from worker.store.rights import missing_commands
from worker.store.shard import Shard
from worker.store.store import stored_shards
from worker.telemetry import logs

Findings = Iterator[tuple[str, str]]  # "ok", "note" or "MEND", and what was found
_NEEDS: dict[Topic, tuple[str, str]] = {
    "impressions": ("ingest", "READ"),
    "rewards": ("ingest", "READ"),
    "dead-letters": ("ingest", "WRITE"),
    "requests": ("select", "READ"),
    "decisions": ("select", "WRITE"),
}


def _settings(settings: Settings) -> Findings:
    Access(settings)
    read_mapping(settings.mapping)
    if settings.experiments:
        yield (
            "ok",
            f"{settings.experiments} declares {len(read_definitions(settings.experiments))} experiments",
        )
    yield "ok", f"the tokens suit --listen {settings.listen}"


def _redis(settings: Settings) -> Findings:
    client = connect(settings)
    shards = stored_shards(client, settings)
    yield "ok", f"Redis at {address(settings)} answers, and evicts no keys"
    yield (
        "ok",
        f"there is a store, with --shards {shards}"
        if shards
        else "there is no store yet; `serve` will make one",
    )
    if missing := missing_commands(client, settings):
        yield "MEND", f"the Redis user needs these commands on ~{settings.namespace}:* : {', '.join(missing)}"
    else:
        yield "ok", "the Redis user may run every command that the worker uses"
        yield from _replicas(settings, Shard(client, settings, 0, shards or 1))
    with reaching(settings):
        for node in memory(client):
            if 0 < node.get("maxmemory", 0) < node["used_memory"] / 0.9:
                yield (
                    "MEND",
                    f"Redis uses {node['used_memory']:,} of {node['maxmemory']:,} bytes: raise maxmemory",
                )


def _replicas(settings: Settings, first_shard: Shard) -> Findings:
    """Whether the running ingest replicas read events as each other, and as one with these settings would."""
    running = Replicas(first_shard).running()
    own = [settings.reading()] if "ingest" in settings.roles else []
    readings = [*own, *running.values()]
    for setting in (differing := disagreements(readings)):
        others = (name for name, each in running.items() if setting in disagreements([readings[0], each]))
        yield (
            "MEND",
            f"ingest runs with another {flag(setting)} on {', '.join(sorted(others))}: give all replicas "
            "the same, or counts depend on which one reads an event",
        )
    if running and not differing:
        yield "ok", "the running ingest replicas have the same topics and mapping"


def _kafka(settings: Settings) -> Findings:
    with closing(kafka.Topics(settings)) as topics:
        yield "ok", f"Kafka at {settings.kafka} answers"
        for role in get_args(Topic):
            (user, right), name = _NEEDS[role], settings.topic(role)
            if user in settings.roles:
                yield _topic(settings, topics, role, name, right)
        if "select" in settings.roles or settings.group:
            group = settings.group or settings.namespace
            try:
                topics.admin.describe_groups([group])
            except kafka.KafkaError as error:
                if "Authorization" in type(error).__name__:
                    yield "MEND", f"the Kafka user needs READ on the groups that start with {group}"


def _topic(settings: Settings, topics: kafka.Topics, role: Topic, name: str, right: str) -> tuple[str, str]:
    (found,) = topics.admin.describe_topics([name])
    if found["error_code"] == 3:  # UNKNOWN_TOPIC_OR_PARTITION
        if name != settings.default_topic(role):
            return "MEND", f"the topic {name} does not exist: create it, or correct --{role}-topic"
        try:
            topics.admin.create_topics({name: {}}, validate_only=True)
        except kafka.KafkaError as error:
            return "MEND", f"the worker cannot create the topic {name} ({type(error).__name__}): create it"
        return "note", f"the topic {name} does not exist yet; `serve` will create it"
    if found["error_code"] or right not in (found.get("authorized_operations") or [right]):
        return "MEND", f"the Kafka user needs {right} on the topic {name}"
    return (
        "ok",
        f"the topic {name} has {len(found['partitions'])} partitions, and the worker may {right.lower()} it",
    )


@click.command("check")
@with_settings("serve", "store", "kafka", "events")
def command(settings: Settings) -> None:
    """Try the settings of `serve`, and say what to mend. It changes nothing."""
    logs.configure()
    checks: dict[Callable[[Settings], Findings], str] = {
        _settings: "",
        _redis: "; check --redis, the password, the user's rights, and that the server runs",
        _kafka: "; check --kafka, the --kafka-* security settings, and that the brokers run",
    }
    colours, faults = {"ok": "green", "note": "yellow", "MEND": "red"}, 0
    for check, advice in checks.items():
        findings: list[tuple[str, str]] = []
        try:
            findings.extend(check(settings))
        except UserError as error:
            findings.append(("MEND", str(error)))
        except (UnavailableError, kafka.KafkaError) as error:
            findings.append(("MEND", f"{str(error).rstrip('.')}{advice}"))
        for verdict, text in findings:
            click.echo(f"{click.style(verdict.ljust(4), fg=colours[verdict])}  {text}")
            faults += verdict == "MEND"
    sys.exit(1 if faults else 0)
