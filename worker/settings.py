"""Every setting, once. Its flag, its `BANDIT_*` variable and its help all come from its field."""

import ipaddress
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from worker.schema.events import read_mapping
from worker.schema.store_settings import Reading
from worker.schema.time import parse_duration, parse_moment

Topic = Literal["impressions", "rewards", "requests", "decisions", "dead-letters", "experiments"]
Scope = Literal["store", "kafka", "events", "serve"]


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_address(text: str) -> Address:
    host, colon, port = text.strip().rpartition(":")
    if not colon or not port.isdigit() or int(port) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT")
    return Address(host.strip("[]") or "0.0.0.0", int(port))


def _kafka_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,230}", text):
        raise ValueError(f"{text!r} must be 1 to 230 letters, digits, dots, dashes or underscores")
    return text


def _positive(text: str) -> int:
    if not text.strip().isdigit() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above zero")
    return int(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.strip().lower():
                return choice
        raise ValueError(f"{text!r} is not one of {', '.join(choices)}")

    return parse


def _roles(text: str) -> frozenset[str]:
    return frozenset(map(_one_of("ingest", "select"), text.split(",")))


def _version(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(\.\d+){1,2}", text):
        raise ValueError(f"{text!r} is not a version such as 2.3")
    return tuple(map(int, text.split(".")))


def _extensions(text: str) -> dict[str, str]:
    if not re.fullmatch(r"[A-Za-z]+=[!-~]+", text) or not all("=" in each for each in text.split(",")):
        raise ValueError("write NAME=VALUE,NAME=VALUE")
    return dict(each.split("=", 1) for each in text.split(","))


def _start(text: str) -> float:
    named = {"earliest": 0.0, "latest": time.time()}
    return named[text.lower()] if text.lower() in named else parse_moment(text)


def _file(text: str) -> Path:
    if not Path(text).exists():
        raise ValueError(f"there is no file {text}")
    return Path(text)


# What `--kafka-option` may set. None of these can change what is counted.
KAFKA_OPTIONS: dict[str, Callable[[str], Any]] = {
    "client.id": str,
    "client.rack": str,
    "compression.type": _one_of("gzip", "snappy", "lz4", "zstd"),
    "sasl.oauthbearer.extensions": _extensions,
    **dict.fromkeys(
        (
            "batch.size",
            "bootstrap.timeout.ms",
            "connections.max.idle.ms",
            "fetch.max.bytes",
            "fetch.max.wait.ms",
            "heartbeat.interval.ms",
            "linger.ms",
            "max.partition.fetch.bytes",
            "max.poll.interval.ms",
            "max.request.size",
            "metadata.max.age.ms",
            "receive.buffer.bytes",
            "reconnect.backoff.max.ms",
            "reconnect.backoff.ms",
            "request.timeout.ms",
            "retry.backoff.ms",
            "send.buffer.bytes",
            "session.timeout.ms",
        ),
        _positive,
    ),
}


def _kafka_options(text: str) -> dict[str, Any]:
    """The error quotes no value: someone may have put a password here."""
    options = {}
    for option in text.split():
        written, equals, value = option.partition("=")
        if not equals or not value:
            raise ValueError("each option must be KEY=VALUE, without spaces")
        if (key := written.lower().replace("_", ".")) not in KAFKA_OPTIONS:
            raise ValueError(f"{written!r} is not one of {', '.join(sorted(KAFKA_OPTIONS))}")
        try:
            options[key] = KAFKA_OPTIONS[key](value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return options


class FileSecret(str):
    """A secret as it was at the start, and the file in which it may be replaced while the worker runs."""

    path: Path

    @classmethod
    def read(cls, path: Path) -> "FileSecret":
        secret = cls(path.read_text(encoding="utf-8-sig").strip())
        secret.path = path
        return secret


def latest(secret: str | None) -> str | None:
    """What a secret's file holds now. If it has none, or that is being rewritten, the secret as it was."""
    with suppress(OSError, UnicodeDecodeError):
        if isinstance(secret, FileSecret):
            return FileSecret.read(secret.path) or secret
    return secret


@dataclass(frozen=True)
class Spec:
    """How a setting is written. A secret can also be read from the file named by `--NAME-file`.

    A flag that `repeats` may be given many times, and `parse` gets all its values with spaces between.
    """

    scope: Scope
    help: str
    default: str | None
    parse: Callable[[str], Any]
    secret: bool
    repeats: bool = False


def _setting(
    scope: Scope,
    help: str,
    default: str | None = None,
    parse: Callable[[str], Any] = str,
    secret: bool = False,
    repeats: bool = False,
) -> Any:
    value = None if default is None else parse(default)
    return field(
        default=value, repr=not secret, metadata={"spec": Spec(scope, help, default, parse, secret, repeats)}
    )


def _kept(help: str, default: str, parse: Callable[[str], Any]) -> Any:
    """A setting that the store keeps. It is None unless given; `Store.in_force` has the value that holds."""
    spec = Spec("store", f"{help} Kept in the store: only `serve` changes it.", default, parse, secret=False)
    return field(default=None, metadata={"spec": spec, "kept": True})


def _topic(topic: Topic) -> Any:
    return _setting("kafka", f"Topic name, if not NAMESPACE.{topic}.", parse=_kafka_name)


@dataclass(frozen=True)
class Settings:
    namespace: str = _setting("store", "Prefix of Redis keys and default topic names.", "bandit", _kafka_name)
    redis: str = _setting(
        "store",
        "URL of a Redis server or of any Cluster node (redis://, rediss://), "
        "or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE.",
        "redis://localhost:6379",
        secret=True,
    )
    redis_password: str | None = _setting("store", "Redis password, if not in the URL.", secret=True)
    redis_sentinel_password: str | None = _setting("store", "The sentinels' own password.", secret=True)
    shards: int | None = _setting(
        "store", "Shards of a new store: 1 on one server and 16 on a Cluster unless set.", parse=_positive
    )
    attribution_window: float | None = _kept(
        "Longest gap between an impression and its reward.", "1h", parse_duration
    )
    max_experiments: int | None = _kept("Cap on undeclared experiments.", "1000", _positive)
    max_segments: int | None = _kept("Cap on the segments of an experiment.", "1000", _positive)
    max_cells: int | None = _kept(
        "Cap on combinations of experiment, arm, segment and group.", "200000", _positive
    )

    kafka: str = _setting("kafka", "Bootstrap servers, separated by commas.", "localhost:9092")
    kafka_api_version: tuple[int, ...] | None = _setting(
        "kafka", "Broker version, if it cannot be asked of the broker.", parse=_version
    )
    kafka_security_protocol: str = _setting(
        "kafka",
        "PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL.",
        "PLAINTEXT",
        _one_of("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    )
    kafka_ssl_ca: Path | None = _setting(
        "kafka", "PEM file of trusted authorities, if not the system's.", parse=_file
    )
    kafka_ssl_cert: Path | None = _setting("kafka", "PEM client certificate, for mutual TLS.", parse=_file)
    kafka_ssl_key: Path | None = _setting("kafka", "PEM key of the client certificate.", parse=_file)
    kafka_ssl_key_password: str | None = _setting("kafka", "Password of that key.", secret=True)
    kafka_sasl_mechanism: str = _setting(
        "kafka",
        "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER.",
        "PLAIN",
        _one_of("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"),
    )
    kafka_sasl_username: str | None = _setting("kafka", "User for PLAIN and SCRAM.")
    kafka_sasl_password: str | None = _setting("kafka", "Password for PLAIN and SCRAM.", secret=True)
    kafka_oauth_token_file: Path | None = _setting(
        "kafka", "File that holds the OAUTHBEARER token; read again for each connection.", parse=_file
    )
    kafka_option: dict[str, Any] | None = _setting(
        "kafka",
        "A client setting that the cluster asks for, as KEY=VALUE. It may be repeated.",
        parse=_kafka_options,
        repeats=True,
    )
    impressions_topic: str | None = _topic("impressions")
    rewards_topic: str | None = _topic("rewards")
    requests_topic: str | None = _topic("requests")
    decisions_topic: str | None = _topic("decisions")
    dead_letters_topic: str | None = _topic("dead-letters")
    experiments_topic: str | None = _topic("experiments")

    mapping: Path | None = _setting(
        "events", "TOML file that says where your events keep each field.", parse=_file
    )

    roles: frozenset[str] = _setting("serve", "What to run: ingest, select or both.", "ingest,select", _roles)
    processes: int = _setting("serve", "Processes for each role.", "1", _positive)
    experiments: Path | None = _setting(
        "serve", "TOML file to apply at start, where it has changed.", parse=_file
    )
    listen: Address = _setting("serve", "HTTP address.", "127.0.0.1:8080", parse_address)
    start_from: float = _setting(
        "serve", "Where a new store starts reading: earliest, latest or a time.", "earliest", _start
    )
    group: str | None = _setting("serve", "Ingest's consumer group, if not NAMESPACE.STORE_ID.")
    partitions: int = _setting("serve", "Partitions of each topic that the worker creates.", "4", _positive)
    replication_factor: int | None = _setting(
        "serve",
        "Copies of each topic that the worker creates: 3 where there are three brokers.",
        parse=_positive,
    )
    token: str | None = _setting("serve", "Bearer token that selects and reads.", secret=True)
    admin_token: str | None = _setting("serve", "Bearer token that also changes experiments.", secret=True)
    no_auth: bool = _setting("serve", "Let anyone select and read off loopback.", "", bool)
    max_scrape_arms: int = _setting("serve", "Cap on the arms in one scrape.", "10000", _positive)
    log_level: str = _setting(
        "serve", "debug, info, warning or error.", "info", _one_of("debug", "info", "warning", "error")
    )

    def given_for_store(self) -> dict[str, Any]:
        """The settings that the store keeps, as far as they were given."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if "kept" in each.metadata}
        return {name: value for name, value in values.items() if value is not None}

    def store_defaults(self) -> dict[str, Any]:
        """What holds in a store that `serve` has not yet given its settings."""
        specs = {each.name: each.metadata["spec"] for each in fields(self) if "kept" in each.metadata}
        return {name: spec.parse(spec.default) for name, spec in specs.items()} | self.given_for_store()

    def reading(self) -> Reading:
        mapping = msgspec.json.encode(read_mapping(self.mapping)).decode()
        return Reading(self.topic("impressions"), self.topic("rewards"), mapping)

    def default_topic(self, topic: Topic) -> str:
        return f"{self.namespace}.{topic}"

    def topic(self, topic: Topic) -> str:
        return getattr(self, f"{topic.replace('-', '_')}_topic") or self.default_topic(topic)

    @property
    def event_topics(self) -> list[str]:
        """The impressions and rewards topics; one name where they share a topic."""
        return sorted({self.topic("impressions"), self.topic("rewards")})
