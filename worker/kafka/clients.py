"""Kafka clients, set up for this job."""

import logging
import ssl
import threading
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka import errors as kafka_errors
from kafka.net.sasl.oauth import AbstractTokenProvider

from worker.errors import UnavailableError, UserError
from worker.kafka import session_timeouts
from worker.kafka.fetches import take_over_fetches
from worker.schema.limits import RECORD_BYTES
from worker.settings import Settings, latest

KafkaError: type[Exception] = kafka_errors.KafkaError
TIMEOUT_MS = 10_000
_EXTENSIONS = "sasl.oauthbearer.extensions"


class UnreachableError(UnavailableError):
    """A failure of Kafka's, in words that name the cluster."""


class _TokenFile(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, path: Path, extensions: dict[str, str]) -> None:
        self._path, self._extensions = path, extensions

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def token(self) -> str:
        return self._path.read_text(encoding="utf-8-sig").strip()


class _Refused(NamedTuple):
    error: Exception

    def get(self) -> NoReturn:
        raise self.error


class _Producer(KafkaProducer):  # type: ignore[misc]
    def send(self, *record: Any, **fields: Any) -> Any:
        """A record that is too large fails in its future, whether the broker or this client refuses it."""
        try:
            return super().send(*record, **fields)
        except kafka_errors.MessageSizeTooLargeError as error:
            return _Refused(error)


def _tls(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ssl_ca)
        # Python 3.13 made this the default. It refuses a private authority that names no key usage.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if settings.kafka_ssl_cert:
            # Without a password to try, OpenSSL would ask for one on the terminal.
            password = latest(settings.kafka_ssl_key_password) or ""
            context.load_cert_chain(settings.kafka_ssl_cert, settings.kafka_ssl_key, password)
    except OSError as error:
        raise UserError(f"the --kafka-ssl-* files or the key's password are wrong: {error}") from None
    return context


def client_config(settings: Settings) -> dict[str, Any]:
    """Raises UserError if the security settings do not fit together."""
    config: dict[str, Any] = {
        "bootstrap_servers": [server.strip() for server in settings.kafka.split(",")],
        "client_id": "bandit-worker",
        "api_version": settings.kafka_api_version,
        "security_protocol": settings.kafka_security_protocol,
        "bootstrap_timeout_ms": 3_000,
        "request_timeout_ms": TIMEOUT_MS,
        "reconnect_backoff_max_ms": 1_000,
    }
    if settings.kafka_security_protocol.endswith("SSL"):
        config["ssl_context"] = _tls(settings)
    if settings.kafka_security_protocol.startswith("SASL"):
        config["sasl_mechanism"] = settings.kafka_sasl_mechanism
        if settings.kafka_sasl_mechanism == "OAUTHBEARER":
            if not settings.kafka_oauth_token_file:
                raise UserError("OAUTHBEARER needs --kafka-oauth-token-file")
            extensions = (settings.kafka_option or {}).get(_EXTENSIONS, {})
            config["sasl_oauth_token_provider"] = _TokenFile(settings.kafka_oauth_token_file, extensions)
        elif settings.kafka_sasl_username and settings.kafka_sasl_password:
            config["sasl_plain_username"] = settings.kafka_sasl_username
            config["sasl_plain_password"] = latest(settings.kafka_sasl_password)
        else:
            raise UserError("SASL needs --kafka-sasl-username and --kafka-sasl-password")
    elif settings.kafka_sasl_password or settings.kafka_oauth_token_file:
        raise UserError("SASL credentials need --kafka-security-protocol SASL_SSL or SASL_PLAINTEXT")
    if _EXTENSIONS in (settings.kafka_option or {}) and "sasl_oauth_token_provider" not in config:
        raise UserError(f"--kafka-option {_EXTENSIONS} needs --kafka-sasl-mechanism OAUTHBEARER")
    return config


def _note_cause(record: logging.LogRecord) -> bool:
    """Why a connection failed (a certificate, a password) is only in the library's log, not in its error."""
    if (
        str(record.msg).startswith("Bootstrap connection") and not _causes
    ):  # the last try only runs out of time
        _causes.extend(each for each in record.args or () if isinstance(each, Exception))
    return logging.getLogger("kafka").isEnabledFor(record.levelno)


_causes: list[Exception] = []
logging.getLogger("kafka.net.manager").setLevel(logging.WARNING)
logging.getLogger("kafka.net.manager").addFilter(_note_cause)


def _client(kind: Any, settings: Settings, **config: Any) -> Any:
    # A client that fails to connect leaves its I/O thread running, unless its transport is closed for it.
    transports = []
    _causes.clear()

    def transport(**options: Any) -> Any:
        transports.append(kind.DEFAULT_CONFIG["kafka_client"](**options))
        return transports[-1]

    options = {key.replace(".", "_"): value for key, value in (settings.kafka_option or {}).items()}
    config = (
        client_config(settings) | config | {key: options[key] for key in options.keys() & kind.DEFAULT_CONFIG}
    )
    if kind is _Producer:  # a record may be sent twice before it is given up
        config["delivery_timeout_ms"] = 2 * config["request_timeout_ms"] + config["linger_ms"]
    try:
        return kind(**config, kafka_client=transport)
    except KafkaError as error:
        for each in transports:
            each.close()
        if isinstance(error, kafka_errors.KafkaConfigurationError):
            raise UserError(f"the --kafka-* settings do not fit together: {error}") from None
        if "disconnected" in (cause := str(next(iter(_causes), error))):
            cause += " (a broker hangs up on a wrong password, certificate or --kafka-security-protocol)"
        raise UnreachableError(f"Kafka at {settings.kafka}: {cause}") from error


def admin(settings: Settings) -> Any:
    return _client(KafkaAdminClient, settings)


def producer(settings: Settings, **overrides: Any) -> Any:
    config = {
        "linger_ms": 5,
        "batch_size": 1 << 18,
        "max_block_ms": TIMEOUT_MS,
        "max_request_size": RECORD_BYTES,
        "allow_auto_create_topics": False,
        "metrics_enabled": False,
        # What the worker writes is written at least once anyway, and this needs one right fewer.
        "enable_idempotence": False,
    }
    return _client(_Producer, settings, **config | overrides)


def consumer(settings: Settings, raw: bool = False, **overrides: Any) -> Any:
    """Its polls give `batches.Record`s or, if `raw`, `batches.RawBatch`es."""
    config = {
        "auto_offset_reset": "none",
        "enable_auto_commit": False,
        "isolation_level": "read_committed",
        "allow_auto_create_topics": False,
        "session_timeout_ms": session_timeouts.current(settings),
        "heartbeat_interval_ms": 1_000,
        "max_poll_interval_ms": max(60_000, session_timeouts.current(settings)),
        "fetch_max_bytes": 4 << 20,
        "max_poll_records": 50_000,
        "metrics_enabled": False,
    }
    client = _client(KafkaConsumer, settings, **config | overrides)
    take_over_fetches(client, raw)
    return client


def close(client: Any) -> None:
    """Closes a client, without waiting long for a broker that may be gone."""
    thread = threading.Thread(target=client.close, daemon=True)
    thread.start()
    thread.join(2)
