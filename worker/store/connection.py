"""Reaching Redis: one server, Sentinel or Cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from worker.errors import UnavailableError, UserError
from worker.settings import Settings, parse_address

_TIMEOUT = 3.0


def address(settings: Settings) -> str:
    """Where Redis is, without the URL's credentials."""
    return settings.redis.rpartition("@")[2].rpartition("://")[2].partition("/")[0].partition("?")[0]


@contextmanager
def reaching(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, RedisClusterException, OSError) as error:
        raise UnavailableError(f"Redis at {address(settings)}: {error}") from error


def connect(settings: Settings) -> Any:
    # Callers retry, because after a failure they must first learn where Redis stands.
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": _TIMEOUT,
        "socket_connect_timeout": _TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
    }
    try:
        if "+sentinel://" in settings.redis:
            return _through_sentinels(settings, options)
        client = redis.Redis.from_url(settings.redis, password=settings.redis_password, **options)
    except ValueError:
        # The library's message may quote the URL's password.
        raise UserError(
            "--redis must look like redis://[USER:PASSWORD@]HOST:PORT[/DB], rediss://... or "
            "redis+sentinel://HOST:PORT,HOST:PORT/SERVICE, with special characters percent-encoded"
        ) from None
    with reaching(settings):
        if not client.info("cluster").get("cluster_enabled"):
            return client
        client.close()
        return redis.RedisCluster.from_url(
            settings.redis, password=settings.redis_password, require_full_coverage=False, **options
        )


def _through_sentinels(settings: Settings, options: dict[str, Any]) -> Any:
    url = urlsplit(settings.redis)
    credentials, at, hosts = url.netloc.rpartition("@")
    service, _, database = url.path.strip("/").partition("/")
    if not service:
        raise ValueError("no service")
    scheme = url.scheme.removesuffix("+sentinel")
    primary = parse_url(f"{scheme}://{credentials}{at}/{database}?{url.query}")  # type: ignore[no-untyped-call]
    options |= {key: value for key, value in primary.items() if key.startswith("ssl_")}
    options["ssl"] = primary.pop("connection_class", None) is not None
    sentinels = redis.Sentinel(
        [parse_address(host) for host in hosts.split(",")],
        sentinel_kwargs=options | {"password": settings.redis_sentinel_password},
    )
    return sentinels.master_for(
        unquote(service), **(options | {"password": settings.redis_password} | primary)
    )


def memory(client: Any) -> list[dict[str, Any]]:
    """`INFO memory` of each primary."""
    if isinstance(client, redis.RedisCluster):
        primaries = client.get_primaries()  # type: ignore[no-untyped-call]
        return [client.info("memory", target_nodes=node) for node in primaries]
    return [client.info("memory")]


def refuse_eviction(client: Any) -> None:
    """No key has a time to live, so the `volatile-*` policies never evict one."""
    for node in memory(client):
        if (policy := node.get("maxmemory_policy", "")).startswith("allkeys"):
            raise UserError(
                f"Redis may evict keys (maxmemory-policy is {policy}), which would lose counts: "
                "set maxmemory-policy to noeviction"
            )
