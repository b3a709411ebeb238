"""The session timeout: a dead member's partitions wait for it, so it is the shortest that the brokers accept.

Brokers do not say what they accept. They only refuse the rest, so ever longer ones are tried.
"""

from collections import deque
from typing import Any

from kafka import errors as kafka_errors
from kafka.protocol.consumer import JoinGroupRequest

from worker.settings import Settings

SHORTEST_MS = 6_000  # that brokers accept by default
_CHOICES_MS = (SHORTEST_MS, 10_000, 20_000, 30_000, 45_000, 60_000)
ADVICE = (
    "give --kafka-option session.timeout.ms=MILLISECONDS, between the brokers' "
    "group.min.session.timeout.ms and group.max.session.timeout.ms"
)
# This process's consumers use the first.
_next_to_try = deque(_CHOICES_MS)


def _given(settings: Settings) -> int | None:
    return (settings.kafka_option or {}).get("session.timeout.ms")


def current(settings: Settings) -> int:
    return _given(settings) or _next_to_try[0]


def try_another() -> None:
    """After the longest comes the shortest again, since the brokers' settings may change."""
    _next_to_try.rotate(-1)


def accepted(settings: Settings, admin: Any, group: str) -> int | None:
    """The timeout that a consumer would end up with, if any. Raises KafkaError if it may not join.

    It asks to join as a member that the group does not know. A broker checks the rights and the timeout
    before it refuses such a member, and the group's real members notice nothing.
    """

    async def join(timeout_ms: int) -> Any:
        request = JoinGroupRequest(
            group_id=group,
            session_timeout_ms=timeout_ms,
            rebalance_timeout_ms=timeout_ms,
            member_id="bandit-worker-check",
            group_instance_id=None,
            protocol_type="consumer",
            protocols=[("range", b"")],
            max_version=7,
        )
        response = await admin._manager.send(request, node_id=await admin._find_coordinator_id(group))
        return kafka_errors.for_code(response.error_code)

    for timeout_ms in [given] if (given := _given(settings)) else _CHOICES_MS:
        error = admin._manager.run(join, timeout_ms)
        if error in (kafka_errors.UnknownMemberIdError, kafka_errors.NoError):
            return timeout_ms
        if error is not kafka_errors.InvalidSessionTimeoutError:
            raise error(group)
    return None
