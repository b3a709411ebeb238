"""Which of a batch's events count, and for which cell: by the definitions, purges and caps in force."""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Bools, Ints
from worker.ingest.lookup import UNKNOWN, Lookup
from worker.schema import limits
from worker.schema.batch import REWARD, Batch, Events
from worker.schema.requests import Problem
from worker.store.admission import Admission, need_renewal, place_times
from worker.store.catalog import Catalog
from worker.store.counting import Accepted
from worker.store.lease import Lease

Refusals = dict[int, Problem]  # by row of the batch
_CAPS = {
    "arms": f"the experiment is at the limit of {limits.ARMS_PER_EXPERIMENT} arms: `forget` frees places",
    "experiments": "the cap on undeclared experiments (--max-experiments) is reached: declare this one",
    "cells": "the cap on cells (--max-cells) is reached: declare this arm",
}


class Sorted(NamedTuple):
    """Events that were purged or forgotten are neither accepted nor refused."""

    accepted: Accepted
    refusals: Refusals
    counters: dict[str, int]


class Acceptance:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._admission = catalog, Admission(catalog)
        self.lookup = Lookup(catalog)

    def sort(self, lease: Lease, batch: Batch, rows: Ints) -> Sorted:
        """`rows` are impressions and rewards of this shard. New names are committed to the store."""
        lookup, events = self.lookup, batch.events.take(rows)
        lookup.refresh()
        experiments = batch.cells.experiment_of[events["cell"]]
        rules, rewards = lookup.rules.take(experiments), events["reward"]
        # A joined reward's arm is its impression's.
        needs_cell = (events["kind"] != REWARD) | ~events["joined"]
        is_kept = ~lookup.is_purged(batch, events, experiments)
        is_forgotten = is_kept & needs_cell & lookup.is_forgotten(batch, events, experiments, "arm")
        is_kept &= ~is_forgotten

        refusals, counters = Refusals(), {"forgotten": int(is_forgotten.sum()), "unsegmented": 0}
        for at in np.flatnonzero(
            is_kept & ~((rules["lowest"] <= rewards) & (rewards <= rules["highest"]))
        ).tolist():
            allowed = [float(rules[at]["lowest"]), float(rules[at]["highest"])]
            message = f"`reward` is {rewards[at]}, outside the experiment's reward_range {allowed}"
            refusals[int(rows[at])], is_kept[at] = Problem("reward_out_of_range", message), False

        numbers, now = lookup.numbers[events["cell"]], time.time()
        times, is_unsegmented = (
            place_times(events["time"], now),
            lookup.is_forgotten(batch, events, experiments, "segment"),
        )
        is_known = (numbers != UNKNOWN) & ~is_unsegmented
        is_known[is_known] = ~need_renewal(self._catalog.names, numbers[is_known], times[is_known], now)
        if len(new := np.flatnonzero(is_kept & needs_cell & ~is_known)):
            numbers[new], reasons = self._admit(
                lease, batch, events.take(new), times[new], is_unsegmented[new]
            )
            is_kept[new] = numbers[new] != UNKNOWN
            counters["unsegmented"] = int((reasons == "segments").sum())
            counters["forgotten"] += int((reasons == "forgotten").sum())
            for cap, message in _CAPS.items():
                refusals |= dict.fromkeys(
                    rows[new[reasons == cap]].tolist(), Problem(f"too_many_{cap}", message)
                )

        events["cell"], events["id"] = numbers, events["id"] ^ rules["salt"]
        if not is_kept.all():
            events, experiments = events.compress(is_kept), experiments[is_kept]
        return Sorted(Accepted(events, experiments, batch.cells.experiments.listed), refusals, counters)

    def _admit(
        self, lease: Lease, batch: Batch, events: Events, times: Ints, is_unsegmented: Bools
    ) -> tuple[Ints, NDArray[np.str_]]:
        """Each event's cell number, and the cap that refused it or its segment."""
        distinct, inverse = np.unique(events["cell"] * 2 + is_unsegmented, return_inverse=True)
        latest = np.zeros(len(distinct), np.intp)
        np.maximum.at(latest, inverse, times)
        named = [batch.cells[at] for at in (distinct >> 1).tolist()]
        cells = [
            cell._replace(segment="") if at & 1 else cell
            for cell, at in zip(named, distinct.tolist(), strict=True)
        ]
        admitted = self._admission.of_events(lease, cells, latest.tolist(), time.time())
        numbers, reasons = (np.array(column) for column in zip(*admitted, strict=True))
        # One that lost its segment to a cap is asked for again, since a place may have come free by then.
        is_lasting = (reasons == "") & (distinct & 1 == 0)
        self.lookup.numbers[distinct[is_lasting] >> 1] = numbers[is_lasting]
        return numbers[inverse], reasons[inverse]
