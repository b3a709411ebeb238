"""Logs on stderr: readable on a terminal, JSON elsewhere, and never a flood."""

import logging
import sys
import time
from typing import Any

import structlog

_QUIET_SECONDS = 30.0
_BURST = 3


class _Throttle(logging.Filter):
    """Lets a message through a few times, then keeps quiet about it for a while and counts."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Any, tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        key = record.msg["event"] if isinstance(record.msg, dict) else (record.pathname, record.lineno)
        since, times = self._seen.get(key, (0.0, 0))
        if time.monotonic() - since > _QUIET_SECONDS:
            if times > _BURST:
                record.left_out = times - _BURST
            since, times = time.monotonic(), 0
        self._seen[key] = (since, times + 1)
        return times < _BURST or record.levelno == logging.DEBUG


def _add_left_out(_logger: Any, _method: str, event: Any) -> Any:
    if left_out := getattr(event["_record"], "left_out", 0):
        event["similar_left_out"] = left_out
    return event


def configure(level: str = "info") -> None:
    shared: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        [*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    renderer: Any = (
        structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=structlog.dev.plain_traceback)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler()
    handler.addFilter(_Throttle())
    processors = [_add_left_out, structlog.stdlib.ProcessorFormatter.remove_processors_meta, renderer]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=processors, foreign_pre_chain=shared))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("worker").setLevel(level.upper())
    # Its debug lines hold credentials, and the worker tells of its errors in its own words.
    logging.getLogger("kafka").setLevel(logging.WARNING if level == "debug" else logging.CRITICAL)
