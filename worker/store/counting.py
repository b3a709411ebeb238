"""One batch of events into one shard, in one script call."""

from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from worker.schema.batch import IMPRESSION, REWARD, Cell, Events
from worker.store.buckets import bucket_ages
from worker.store.catalog import Catalog

Swap = tuple[str, str, str]  # a field, what it must hold now ("" for nothing), and what it is to hold

_JOINED = np.dtype([("id", "<u8"), ("stamp", "<u4"), ("cell", "<u4"), ("mark", "<f8"), ("reward", "<f8")])
_SUMS = np.dtype([("cell", "<u4"), ("minute", "<f8"), ("sums", "<f8", 6)])


class Changes(NamedTuple):
    """What moves together with the counts."""

    offsets: list[Swap]
    refused: list[Swap]
    counters: dict[str, int]


class Outcome(NamedTuple):
    """Unless it is `done`, nothing was written: the definitions have changed, or caps refuse some cells."""

    done: bool
    capped: dict[int, str]
    unsegmented: int = 0


def count(catalog: Catalog, events: Events, cells: list[Cell], changes: Changes, now: float) -> Outcome:
    shard, window = catalog.shard, catalog.in_force.attribution_window
    # A joined reward's arm is its impression's. It is given a number that stands for its experiment.
    needs_cell = (events["kind"] == IMPRESSION) | ~events["joined"]
    uses = np.bincount(events["cell"], needs_cell, len(cells))
    salts, experiment_numbers = np.zeros(len(cells), np.uint64), np.zeros(len(cells), np.uint32)
    experiments: dict[str, dict[str, Any]] = {}
    salt_of: dict[str, int] = {}
    for number in np.flatnonzero(np.bincount(events["cell"])).tolist():
        name, arm, segment, group = cells[number]
        record = catalog[name]
        if name not in experiments:
            # A purge changes the salt, so that no reward finds an impression from before it.
            salt_of[name] = xxh3_64_intdigest(name.encode(), record.purge)
            experiments[name] = {
                "name": name,
                "number": len(cells) + len(experiments),
                "declared": record.definition is not None,
                "cuts": record.cuts,
                "cells": [],
            }
        salts[number], experiment_numbers[number] = salt_of[name], experiments[name]["number"]
        if used := int(uses[number]):
            experiments[name]["cells"].append((arm, segment, group, arm in record.arms, number, used))

    chosen = events if events["joined"].all() else events.compress(events["joined"])
    is_reward = chosen["kind"] == REWARD
    joined = np.empty(len(chosen), _JOINED)
    joined["id"] = chosen["id"] ^ salts[chosen["cell"]]
    joined["cell"] = np.where(is_reward, experiment_numbers[chosen["cell"]], chosen["cell"])
    joined["stamp"], joined["reward"] = chosen["stamp"], chosen["reward"]
    joined["mark"] = 2 * chosen["time"] + is_reward

    arguments = changes._asdict() | {
        "config": catalog.config,
        "experiments": list(experiments.values()),
        "caps": catalog.caps(),
        "buckets": bucket_ages(window, now),
        "window_ms": round(window * 1000),
        "is_backlog": bool(len(chosen) and chosen["stamp"].min() < now - window / 2 - 5),
    }
    sums = _sums(events if needs_cell.all() else events.compress(needs_cell))
    status, *rest = shard.run("count", arguments, joined.tobytes(), sums, experiments=experiments)
    if status == b"done":
        return Outcome(True, {}, rest[0])
    return Outcome(False, {number: cap.decode() for number, cap in zip(rest[::2], rest[1::2], strict=True)})


def _sums(events: Events) -> bytes:
    """By cell and minute, as if no impression were a repeat. The script takes back those that are."""
    minutes, milliseconds = np.divmod(events["time"], 60_000)
    keys, slots = np.unique(minutes << 31 | events["cell"], return_inverse=True)
    count, reward, seconds = events["count"], events["reward"], milliseconds / 1000 * events["joined"]
    shown = count * (events["kind"] == IMPRESSION)
    columns = (shown, count * reward, count * reward**2, events["joined"], seconds, seconds**2)
    sums = np.empty(len(keys), _SUMS)
    sums["cell"], sums["minute"] = keys & (2**31 - 1), (keys >> 31) * 60
    for at, column in enumerate(columns):
        sums["sums"][:, at] = np.bincount(slots, column, len(keys))
    return sums.tobytes()
