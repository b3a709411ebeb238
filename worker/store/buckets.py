"""Counts by time: which bucket an impression is in, moving buckets as they age, and cutting some out."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from worker.errors import UserError
from worker.store.catalog import Catalog
from worker.store.rows import Rows

HOUR, DAY = 3600, 86400


def bucket_ages(window: float, now: float) -> dict[str, float]:
    """Minutes are kept for the window (an hour to a day) and an hour more, hours for 30 days."""
    return {
        "to": now + DAY,
        "minutes_from": (now - min(max(window, HOUR), DAY) - HOUR) // HOUR * HOUR,
        "hours_from": (now - 30 * DAY) // HOUR * HOUR,
    }


def due(catalog: Catalog, now: float) -> list[str]:
    """Some experiments whose buckets need tidying."""
    names = catalog.shard.call("zrange", catalog.shard.keys["due"], 0, now, byscore=True, offset=0, num=20)
    return [name.decode() for name in names]


def tidy(catalog: Catalog, experiment: str, now: float) -> Iterator[None]:
    """A pass over an experiment's buckets, which yields after each page so that other work can go on."""
    ages = bucket_ages(catalog.in_force.attribution_window, now)
    keys, cursor = ["rows", "hours"], "0"
    record = catalog[experiment]
    while keys:
        said = {"name": experiment, "revision": record.revision, "cuts": record.cuts}
        arguments = {"experiment": said, "buckets": ages, "key": keys[0], "cursor": cursor}
        status, *rest = catalog.shard.run("tidy", arguments, experiments=[experiment])
        if status != b"done":
            catalog.sync()
            record, keys, cursor = catalog[experiment], ["rows", "hours"], "0"
        elif (cursor := rest[0].decode()) == "0":
            keys.pop(0)
        yield


class Cut(NamedTuple):
    start: int
    end: int
    removed: dict[str, tuple[float, float]]  # impressions and reward sum by arm


def plan_cut(catalog: Catalog, experiment: str, start: float, end: float, now: float) -> Cut:
    """The span widened to whole buckets, and what it holds."""
    shard = catalog.shard
    ages = bucket_ages(catalog.in_force.attribution_window, now)
    if not start < end <= ages["to"]:
        raise UserError("--from must be before --to, and --to at most a day ahead")
    if start < ages["hours_from"]:
        raise UserError("--from is more than 30 days ago, and only totals are kept of that time")
    keys = shard.keys.of_experiment(experiment)
    rows = Rows.of(page for kind in ("rows", "hours") for page in shard.scan(keys[kind]))
    names, minutes, hours = rows.names(), rows.numbers(b"m"), rows.numbers(b"h")

    def width(moment: float) -> int:
        # Ten minutes of margin: a worker must not fold these minutes into an hour before it hears of the cut.
        fresh = moment >= bucket_ages(catalog.in_force.attribution_window, now + 600)["minutes_from"]
        return 60 if fresh and moment // HOUR * HOUR not in hours[1] else HOUR

    start, end = math.floor(start / width(start)) * width(start), math.ceil(end / width(end)) * width(end)
    removed: dict[str, tuple[float, float]] = {}
    for cells, starts, sums in (minutes, hours):
        inside = (start <= starts) & (starts < end)
        impressions, rewards = (np.bincount(cells[inside], sums[inside, column]) for column in (0, 1))
        for cell in np.unique(cells[inside]).tolist():
            before = removed.get(names[cell][0], (0.0, 0.0))
            removed[names[cell][0]] = (before[0] + impressions[cell], before[1] + rewards[cell])
    return Cut(start, end, removed)


def apply_cut(catalog: Catalog, experiment: str, cut: Cut, now: float) -> None:
    """From the first step on, nothing more counts in the span. If this stops short, ingest finishes it."""
    span = (cut.start, cut.end)
    catalog.edit(experiment, lambda old: replace(old, cuts=tuple(sorted({*old.cuts, span}))))
    for _ in tidy(catalog, experiment, now):
        pass
