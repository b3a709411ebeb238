"""What one shard makes of the cells and experiments that events have named, in arrays.

It lasts from batch to batch, so a batch costs nothing for each cell or experiment that was seen before.
"""

from fnmatch import fnmatchcase

import numpy as np
from xxhash import xxh3_64_intdigest

from worker.bandit.evidence import Bools, Ints
from worker.schema.batch import Batch, Cutoffs, Events, Partition, SeenCells, cutoff_of
from worker.store.catalog import Catalog
from worker.store.keys import shard_of

UNKNOWN = -1
# A purge changes an experiment's salt, so that no reward finds an impression from before it.
_RULES = np.dtype([("salt", "u8"), ("lowest", "f8"), ("highest", "f8"), ("has_forgotten", "?")], align=True)


class Lookup:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._changed = catalog, catalog.watch()
        self._start(SeenCells())

    def _start(self, cells: SeenCells) -> None:
        self._cells, self._generation = cells, self._catalog.names.generation
        # By cell: its number in the store.
        self.numbers = np.zeros(0, np.int32)
        # By experiment. Events without one are the first shard's to account for.
        self.is_mine: Bools = np.zeros(0, bool)
        self.rules = np.zeros(0, _RULES)
        self._purged: dict[int, Cutoffs] = {}
        self._purged_before: dict[Partition, Ints] = {}

    def extend(self, cells: SeenCells) -> None:
        if cells is not self._cells:
            self._start(cells)
        if missing := len(cells) - len(self.numbers):
            self.numbers = np.append(self.numbers, np.full(missing, UNKNOWN, np.int32))
        if names := cells.experiments.listed[len(self.is_mine) :]:
            shard = self._catalog.shard
            is_mine = [(shard_of(name, shard.of) if name else 0) == shard.index for name in names]
            self.is_mine = np.append(self.is_mine, is_mine)

    def refresh(self) -> None:
        """Call it under the lease, before the arrays are used to count."""
        experiments, known = self._cells.experiments, len(self.rules)
        changed = [experiments[name] for name in self._changed if name in experiments]
        self._changed.clear()
        if known < len(self.is_mine):
            changed += (known + np.flatnonzero(self.is_mine[known:])).tolist()
            self.rules = np.append(self.rules, np.zeros(len(self.is_mine) - known, _RULES))
            self._purged_before.clear()
        for at in changed:
            record = self._catalog[name := experiments.listed[at]]
            salt = xxh3_64_intdigest(name.encode(), record.purge)
            if at < known and self.is_mine[at] and salt != self.rules[at]["salt"]:
                self._cells.purged += int((self._cells.experiment_of == at).sum())
            self.rules[at] = (salt, *record.reward_range, bool(record.forgotten))
            if record.purged_before != self._purged.get(at, {}):
                self._purged[at] = record.purged_before
                self._purged_before.clear()
        if self._generation != self._catalog.names.generation:
            self._generation, self.numbers[:] = self._catalog.names.generation, UNKNOWN

    def is_purged(self, batch: Batch, events: Events, experiments: Ints) -> Bools:
        is_purged = np.zeros(len(events), bool)
        for number, partition in enumerate(batch.partitions if self._purged else ()):
            if partition not in self._purged_before:
                self._purged_before[partition] = before = np.zeros(len(self.rules), np.intp)
                before[list(self._purged)] = [cutoff_of(partition, each) for each in self._purged.values()]
            rows = np.flatnonzero(events["partition"] == number)
            is_purged[rows] = events["place"][rows] < self._purged_before[partition][experiments[rows]]
        return is_purged

    def is_forgotten(self, batch: Batch, events: Events, experiments: Ints, kind: str) -> Bools:
        """Which events came before a `forget` whose glob their arm, or their segment, matches."""
        found = np.zeros(len(events), bool)
        for at in np.unique(experiments[self.rules["has_forgotten"][experiments]]).tolist():
            for said in self._catalog[self._cells.experiments.listed[at]].forgotten.values():
                if said.glob and said.kind == kind:
                    before = np.array([cutoff_of(partition, said.before) for partition in batch.partitions])
                    rows = np.flatnonzero(
                        (experiments == at) & (events["place"] < before[events["partition"]])
                    )
                    cells, inverse = np.unique(events["cell"][rows], return_inverse=True)
                    names, kept = (
                        (getattr(self._cells[cell], kind) for cell in cells.tolist()),
                        {"", *said.kept},
                    )
                    matches = [name not in kept and fnmatchcase(name, said.glob) for name in names]
                    found[rows] |= np.array(matches, bool)[inverse]
        return found
