"""Durations and moments as people write them."""

import re
from datetime import datetime

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"(\d{1,12}(?:\.\d+)?)\s*(ms|[smhdw])\s*"
DURATION_PATTERN = f"^({_PART})+$"


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `1h` or `1h30m`."""
    words = text.strip().lower()
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, words))
    if not re.match(DURATION_PATTERN, words) or seconds <= 0:
        raise ValueError(f"{text!r} is not a duration above zero, such as 90s, 15m, 1h or 7d")
    return seconds


def parse_moment(text: str) -> float:
    """Unix seconds of an ISO 8601 time. The zone is required: a guess could be hours off."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError(f"{text!r} is not a time such as 2027-01-04T09:30Z") from None
    if moment.tzinfo is None:
        raise ValueError(f"{text!r} has no time zone: write it like 2027-01-04T09:30Z or ...T09:30+01:00")
    return moment.timestamp()
