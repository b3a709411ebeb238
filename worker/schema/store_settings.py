"""The settings that decide what an event counts for. The store keeps them, so that all processes agree."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from worker.bandit.evidence import Ints
from worker.schema.events import Mapping


class Reading(Struct, frozen=True):
    """Where a replica reads events, and how. Each has its own, so that a change can be rolled out."""

    impressions_topic: str
    rewards_topic: str
    mapping: str  # as JSON with every field spelt out, so that files which mean the same are equal

    def parsed_mapping(self) -> Mapping:
        return msgspec.json.decode(self.mapping, type=Mapping)


class StoreSettings(Struct, frozen=True):
    """The values in force."""

    attribution_window: float
    max_experiments: int
    max_segments: int
    max_cells: int
    # That of the ingest replica which started last. Commands that read events again go by it.
    reading: Reading | None = None


class Revised(NamedTuple):
    """One stored setting. A default has revision 0, so it never replaces a value that somebody gave."""

    revision: int
    value: Any


Stored = dict[str, Revised]
# With a time, this names a setting that holds the window which was in force until then.
_FORMER_WINDOW = "attribution_window until "


class Windows:
    """A decision keeps the attribution window that was in force at the time of its impression."""

    def __init__(self, present: float, stored: Stored) -> None:
        former = sorted(each for name, each in stored.items() if name.startswith(_FORMER_WINDOW))
        self._ends = np.array([each.revision for each in former], np.int64)
        self._lengths = np.round(1000 * np.array([*(each.value for each in former), present])).astype(
            np.int64
        )

    def at(self, times: Ints) -> Ints:
        """In milliseconds, as the times are."""
        windows: Ints = self._lengths[self._ends.searchsorted(times, side="right")]
        return windows

    def longest_since(self, second: int) -> float:
        """In seconds: the longest window that may still be open at that moment, or later."""
        is_open = np.append(self._ends + 2 * self._lengths[:-1] > second * 1000, True)
        return float(self._lengths[is_open].max() / 1000)


def in_force(stored: Stored, defaults: dict[str, Any]) -> StoreSettings:
    return msgspec.convert(defaults | {name: each.value for name, each in stored.items()}, StoreSettings)


def revise(stored: Stored, given: dict[str, Any], defaults: dict[str, Any], now: float) -> Stored:
    """The stored settings after a worker has started with the values `given`."""
    revised = {name: Revised(0, value) for name, value in defaults.items()} | stored
    for name, value in msgspec.json.decode(msgspec.json.encode(given)).items():
        old = revised.get(name, Revised(0, None))
        if old.value != value or not old.revision:
            # Revisions follow the clock, so they still grow after Redis has lost the newest.
            revised[name] = Revised(max(old.revision + 1, int(now * 1000)), value)
    return revised


def former_window(old: Stored, new: Stored) -> Stored:
    """What `Windows` needs to know of a change of settings."""
    was, now = old.get("attribution_window"), new["attribution_window"]
    is_changed = was is not None and was.value != now.value
    return {f"{_FORMER_WINDOW}{now.revision}": Revised(now.revision, was.value)} if was and is_changed else {}


def merge(*copies: Stored) -> Stored:
    """The latest revision of each setting. The order of the copies makes no difference."""
    settings = (setting for copy in copies for setting in copy.items())
    return dict(sorted(settings, key=lambda each: (each[1].revision, repr(each[1].value))))


def disagreements(readings: Iterable[Reading]) -> list[str]:
    """The settings that are not the same in all of these."""
    values = [msgspec.structs.asdict(reading) for reading in readings]
    return [
        name for name in Reading.__struct_fields__ if any(each[name] != values[0][name] for each in values)
    ]
