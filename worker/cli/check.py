import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import click
from kafka.errors import GroupAuthorizationFailedError, RetriableError
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from worker import kafka
from worker.backup.topic import ExperimentsTopic
from worker.cli.options import flag, with_settings
from worker.errors import UnavailableError, UserError
from worker.kafka import session_timeouts
from worker.schema.definitions import read_definitions
from worker.schema.events import read_mapping
from worker.schema.store_settings import disagreements
from worker.serving.access import Access
from worker.settings import Settings, Topic
from worker.store.connection import address, connect, memory, reaching, why_unwritable
from worker.store.migration import steps as migration
from worker.store.replicas import Replicas
from worker.store.rights import missing_commands
from worker.store.shard import Shard
from worker.store.store import stored_meta, stored_shards
from worker.telemetry import logs

Findings = Iterator[tuple[str, str]]  # "ok", "note" or "MEND", and what was found
_NEEDS: dict[Topic, tuple[str, str]] = {
    "impressions": ("ingest", "READ"),
    "rewards": ("ingest", "READ"),
    "dead-letters": ("ingest", "WRITE"),
    "requests": ("select", "READ"),
    "decisions": ("select", "WRITE"),
}
_AT_RISK = ". Until then, definitions, pauses, cuts and purges can be lost with Redis"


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
    unconverted = migration.unconverted_shards(client, settings)
    shards = unconverted[0].of if unconverted else stored_shards(client, settings)
    yield "ok", f"Redis at {address(settings)} answers"
    yield from _room(settings, client)
    yield (
        "ok",
        f"there is a store, with --shards {shards}"
        if shards
        else "there is no store yet; `serve` will make one",
    )
    yield from migration.findings(client, settings, unconverted)
    if missing := missing_commands(client, settings):
        yield "MEND", f"the Redis user needs these commands on ~{settings.namespace}:* : {', '.join(missing)}"
    else:
        yield "ok", "the Redis user may run every command that the worker uses"
        yield from _replicas(settings, Shard(client, settings, 0, shards or 1))


def _room(settings: Settings, client: Any) -> Findings:
    with reaching(settings):
        nodes, refusal = memory(client), why_unwritable(client)
    if refusal:
        yield "MEND", f"Redis refuses writes: {refusal}"
    if all(node.policy for node in nodes):
        yield "ok", "Redis evicts no keys"
    else:
        yield "note", "Redis does not say whether it evicts keys: see that its maxmemory-policy is noeviction"
    if any(node.used is None or node.limit is None for node in nodes):
        yield "note", "Redis does not say how full it is, so the worker cannot warn of that"
    for node in nodes:
        if node.fullness > 0.9:
            yield "MEND", f"Redis uses {node.used:,} of {node.limit:,} bytes: raise maxmemory"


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
        for role, (user, right) in _NEEDS.items():
            if user in settings.roles:
                yield _topic(settings, topics, role, right)
        yield from _experiments_topic(settings, topics)
        # Ingest's own group ends in the store's id, so it needs the right to any name with this prefix.
        groups = {"ingest": settings.group or f"{settings.namespace}.check", "select": settings.namespace}
        for user in sorted(settings.roles):
            yield _group(settings, topics, user, groups[user])
    # These refuse settings that do not fit together. The consumer has no topic, so it joins no group.
    kafka.close(kafka.consumer(settings, group_id=settings.namespace))
    kafka.close(kafka.producer(settings))


# A new cluster has no group coordinator until it is first asked for one.
@retry(
    retry=retry_if_exception_type(RetriableError),
    stop=stop_after_delay(20),
    wait=wait_fixed(0.2),
    reraise=True,
)
def _group(settings: Settings, topics: kafka.Topics, user: str, group: str) -> tuple[str, str]:
    try:
        timeout_ms = session_timeouts.accepted(settings, topics.admin, group)
    except GroupAuthorizationFailedError:
        is_prefix = user == "ingest" and not settings.group
        which = f"the groups that start with {settings.namespace}." if is_prefix else f"the group {group}"
        return "MEND", f"the Kafka user needs READ on {which}"
    if not timeout_ms:
        return "MEND", f"Kafka refuses {user}'s session timeout: {session_timeouts.ADVICE}"
    return "ok", f"{user} may join its consumer group, with a session timeout of {timeout_ms / 1000:g} s"


def _unwritable(configs: dict[str, str], partitions: list[Any], role: Topic) -> str | None:
    """Why the topic would refuse what the worker writes, as far as this user may see its settings."""
    in_sync, needed = min(len(each["isr_nodes"]) for each in partitions), configs.get("min.insync.replicas")
    # Newer brokers ask for no more replicas than a partition has.
    if needed and in_sync < min(int(needed), *(len(each["replica_nodes"]) for each in partitions)):
        return f"it has {in_sync} replicas in sync, and its min.insync.replicas is {needed}"
    if role == "decisions" and "compact" in configs.get("cleanup.policy", ""):
        return "its cleanup.policy is compact, which refuses the answer to a request that has no key"
    return None


def _topic(settings: Settings, topics: kafka.Topics, role: Topic, *rights: str) -> tuple[str, str]:
    name, needed = settings.topic(role), " and ".join(rights)
    (found,) = topics.admin.describe_topics([name])
    if found["error_code"] == 3:  # UNKNOWN_TOPIC_OR_PARTITION
        if name != settings.default_topic(role):
            return "MEND", f"the topic {name} does not exist: create it, or correct --{role}-topic"
        if refusal := topics.create(role, dry_run=True):
            advice = "create it, or correct --partitions or --replication-factor"
            return "MEND", f"the worker cannot create the topic {name} ({refusal}): {advice}"
        return "note", f"the topic {name} does not exist yet; `serve` will create it"
    if found["error_code"] or set(rights) - set(found.get("authorized_operations") or rights):
        return "MEND", f"the Kafka user needs {needed} on the topic {name}"
    if leaderless := [each["partition_index"] for each in found["partitions"] if each["leader_id"] < 0]:
        return (
            "MEND",
            f"the topic {name} has no leader for its partitions {sorted(leaderless)}: bring a broker back",
        )
    if "WRITE" in rights and (refusal := _unwritable(topics.configs(name), found["partitions"], role)):
        return "MEND", f"the worker cannot write the topic {name}: {refusal}"
    return (
        "ok",
        f"the topic {name} has {len(found['partitions'])} partitions, and the worker may {needed.lower()} it",
    )


def _experiments_topic(settings: Settings, topics: kafka.Topics) -> Findings:
    name = settings.topic("experiments")
    verdict, text = _topic(settings, topics, "experiments", "READ", "WRITE")
    yield verdict, f"{text}{_AT_RISK * (verdict == 'MEND')}"
    if verdict != "ok":
        return
    if not (policy := topics.configs(name).get("cleanup.policy")):
        yield (
            "MEND",
            f"the Kafka user needs DESCRIBE_CONFIGS on the topic {name}, to see that it is compacted",
        )
    elif policy != "compact":
        yield "MEND", f"the topic {name} has the cleanup.policy {policy}: set it to compact{_AT_RISK}"
    try:
        store_id = stored_meta(connect(settings), settings).get("id")
    except (UnavailableError, UserError):  # the check of Redis has told of it
        return
    with closing(ExperimentsTopic(settings)) as topic:
        topic.read()
    if (owner := topic.contents.owner) and not store_id:
        yield (
            "note",
            f"a new store will take its experiments from the topic {name}, and write it after `claim`",
        )
    elif owner and owner.store != store_id:
        advice = "run `bandit-worker claim`, or give a staging copy an --experiments-topic of its own"
        yield "MEND", f"the topic {name} belongs to another store: {advice}{_AT_RISK}"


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
