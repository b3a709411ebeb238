"""Reaching Redis: one server, Sentinel or Cluster.

The client that `connect` returns lasts for ever. It finds the primary again after a failover, finds a Cluster
whose nodes have all moved, and logs in with what the password's file holds now.
"""

import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.credentials import CredentialProvider
from redis.exceptions import NoPermissionError, RedisClusterException, ResponseError
from redis.retry import Retry

from worker.errors import UnavailableError, UserError
from worker.settings import Settings, latest, parse_address

OLDEST_REDIS = 7
_TIMEOUT = 3.0
_RECHECK_SECONDS = 2.0
# A script that may write, by its first line, and does not. Redis refuses it whenever it would refuse a write.
_COULD_WRITE = ("EVAL", "#!lua\nreturn 1", 0)


class _FollowsPrimary(redis.connection.AbstractConnection):
    """A connection that is made anew once its server takes no writes, even if it is only used to read.

    After a failover behind one address the old primary keeps its connections, and only a new connection
    reaches the new one. The pool calls `connect` each time it lends a connection, so this holds for every
    command, pipeline and transaction, and never happens in the middle of one.
    """

    _recheck_at = 0.0

    def connect(self) -> None:
        if self._sock and time.monotonic() < self._recheck_at:
            return
        if self._sock and not self._takes_writes():
            self.disconnect()
        super().connect()  # type: ignore[no-untyped-call]
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS

    def _takes_writes(self) -> bool:
        try:
            self.send_command(*_COULD_WRITE)  # type: ignore[no-untyped-call]
            self.read_response()
        except (ResponseError, redis.ConnectionError):  # the second if it was closed while idle
            return False
        return True


class _Login(CredentialProvider):
    """Asks for the user and password at each new connection."""

    def __init__(self, read: Callable[[], tuple[str | None, str | None]]) -> None:
        self._read = read

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        user, password = self._read()
        return (user, password or "") if user else (password or "",)


def _login(read: Callable[[], tuple[str | None, str | None]]) -> dict[str, Any]:
    return {"credential_provider": _Login(read)} if any(read()) else {}


def _credentials(settings: Settings) -> tuple[str | None, str | None]:
    url = urlsplit(latest(settings.redis) or "")
    query = dict(parse_qsl(url.query))
    user = unquote(url.username or "") or query.get("username")
    return user, unquote(url.password or "") or query.get("password") or latest(settings.redis_password)


def _without_credentials(text: str) -> str:
    url = urlsplit(text)
    query = urlencode([each for each in parse_qsl(url.query) if each[0] not in ("username", "password")])
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}?{query}"


def address(settings: Settings) -> str:
    """Where Redis is, without the URL's credentials."""
    return settings.redis.rpartition("@")[2].rpartition("://")[2].partition("/")[0].partition("?")[0]


@contextmanager
def reaching(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, RedisClusterException, OSError) as error:
        raise UnavailableError(f"Redis at {address(settings)}: {error}") from error


@contextmanager
def connection_for(client: Any, settings: Settings, key: str) -> Iterator[Any]:
    """A connection to the primary that has the key. It is closed if Redis fails while it is lent."""
    is_cluster = isinstance(client, redis.RedisCluster)
    with reaching(settings):
        try:
            node = client.get_redis_connection(client.get_node_from_key(key)) if is_cluster else client
            connection = node.connection_pool.get_connection()
            try:
                yield connection
            except BaseException as error:
                if not isinstance(error, UnavailableError | UserError):  # replies may be left unread
                    connection.disconnect()
                raise
            finally:
                node.connection_pool.release(connection)
        except (redis.RedisError, RedisClusterException):
            if is_cluster:  # the key may have moved, or its node be gone
                client.nodes_manager.initialize()
            raise


def connect(settings: Settings) -> Any:
    # Callers retry, because after a failure they must first learn where Redis stands.
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": _TIMEOUT,
        "socket_connect_timeout": _TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
    }
    try:
        url, login = _without_credentials(settings.redis), _login(lambda: _credentials(settings))
        if url.startswith("rediss"):
            # Python 3.13 made this the default. It refuses a private authority that names no key usage.
            options["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
        if "+sentinel://" in url:
            client = _through_sentinels(settings, url, options, login)
        else:
            client = redis.Redis.from_url(url, **options | login)
    except ValueError:
        # The library's message may quote the URL's password.
        raise UserError(
            "--redis must look like redis://[USER:PASSWORD@]HOST:PORT[/DB], rediss://... or "
            "redis+sentinel://HOST:PORT,HOST:PORT/SERVICE, with special characters percent-encoded"
        ) from None
    pool = client.connection_pool
    pool.connection_class = type("Connection", (_FollowsPrimary, pool.connection_class), {})
    with reaching(settings):
        _refuse_old_version(client, settings)
        if not _info(client, "cluster").get("cluster_enabled"):
            return client
        client.close()
        # With dynamic startup nodes it would forget the one name that outlives the nodes' addresses.
        return redis.RedisCluster.from_url(
            url, require_full_coverage=False, dynamic_startup_nodes=False, **options | login
        )


def _through_sentinels(settings: Settings, text: str, options: dict[str, Any], login: dict[str, Any]) -> Any:
    url = urlsplit(text)
    service, _, database = url.path.strip("/").partition("/")
    if not service:
        raise ValueError("no service")
    scheme = url.scheme.removesuffix("+sentinel")
    primary = parse_url(f"{scheme}:///{database}?{url.query}")  # type: ignore[no-untyped-call]
    options = options | {key: value for key, value in primary.items() if key.startswith("ssl_")}
    options["ssl"] = primary.pop("connection_class", None) is not None
    sentinels = redis.Sentinel(
        [parse_address(host) for host in url.netloc.split(",")],
        sentinel_kwargs=options | _login(lambda: (None, latest(settings.redis_sentinel_password))),
    )
    return sentinels.master_for(unquote(service), **options | login | primary)


def _info(client: Any, section: str, **target: Any) -> dict[str, Any]:
    """A managed server may leave out any figure, or not know the section."""
    try:
        return dict(client.info(section, **target))
    except ResponseError as error:
        is_hidden = any(word in str(error).lower() for word in ("unknown", "unsupported", "not supported"))
        if is_hidden and not isinstance(error, NoPermissionError):
            return {}
        raise


def _refuse_old_version(client: Any, settings: Settings) -> None:
    version = str(_info(client, "server").get("redis_version", ""))
    if (major := version.partition(".")[0]).isdigit() and int(major) < OLDEST_REDIS:
        raise UserError(
            f"Redis at {address(settings)} is version {version}: "
            f"the worker needs Redis {OLDEST_REDIS}.0 or later, or Valkey"
        )


def _primaries(client: Any) -> list[dict[str, Any]]:
    """For each primary, the keywords that send a command there."""
    if isinstance(client, redis.RedisCluster):
        return [{"target_nodes": node} for node in client.get_primaries()]  # type: ignore[no-untyped-call]
    return [{}]


class Memory(NamedTuple):
    """What a primary says of its memory. None is a figure that it does not give."""

    used: int | None
    limit: int | None  # 0 if there is none
    policy: str | None

    @property
    def fullness(self) -> float:
        return (self.used or 0) / (self.limit or 2**60)


def memory(client: Any) -> list[Memory]:
    """Of each primary."""
    found = []
    for target in _primaries(client):
        info = _info(client, "memory", **target)
        used, limit = (
            value if isinstance(value := info.get(name), int) else None
            for name in ("used_memory", "maxmemory")
        )
        found.append(Memory(used, limit, str(info.get("maxmemory_policy") or "") or None))
    return found


def refuse_eviction(client: Any) -> None:
    """No key has a time to live, so the `volatile-*` policies never evict one."""
    for node in memory(client):
        if node.policy and node.policy.startswith("allkeys"):
            raise UserError(
                f"Redis may evict keys (maxmemory-policy is {node.policy}), which would lose counts: "
                "set maxmemory-policy to noeviction"
            )


def why_unwritable(client: Any) -> str | None:
    """Redis's reason if it would refuse a write now."""
    try:
        for target in _primaries(client):
            client.execute_command(*_COULD_WRITE, **target)
    except ResponseError as error:
        return str(error)
    return None
