"""Keeping a name's place through a rebuild.

A rebuild may read events in another order, so junk could take the places of names that were counted. That
can only happen once a cap has been reached. The names that have places are then written down as facts, and
a store that lacks them gives them their places before it admits any other.
"""

import time
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from worker.schema.batch import Cell
from worker.schema.definitions import Record
from worker.store.catalog import Catalog
from worker.store.names import Pages

# Writing down an experiment's names takes time in step with their number. It gets at most this share.
_SHARE_OF_TIME = 0.1


class Reservations:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._unchecked, self._unwritten = catalog.watch(), catalog.watch()
        # The record, and the names' generation, under which an experiment was last found to lack nothing.
        self._checked: dict[str, tuple[Record, int]] = {}
        self._write_after = 0.0

    def missing(self, held_after: float) -> dict[Cell, int]:
        """The reserved cells that have no number, and until when each has its place."""
        missing, names = dict[Cell, int](), self._catalog.names
        for name in self._unchecked:
            record, (checked, generation) = self._catalog[name], self._checked.get(name, (None, 0))
            if record.reserved and (checked is not record or generation != names.generation):
                cells = _reserved_cells(name, record)
                if lacking := {
                    c: until for c, until in cells if until > held_after and c not in names.numbers
                }:
                    missing |= lacking
                else:
                    self._checked[name] = (record, names.generation)
        self._unchecked.intersection_update(cell.experiment for cell in missing)
        return missing

    def write(self, capped: set[str | None]) -> None:
        """For the experiments in which a cap has refused a name. None stands for all of the shard's."""
        if (began := time.monotonic()) < self._write_after:
            return
        names = self._catalog.names
        for name in self._unwritten.copy() if None in capped else self._unwritten & capped:
            if pages := names.live.get(name):
                self._checked[name] = (
                    self._catalog.edit(name, partial(_with_reserved, pages)),
                    names.generation,
                )
            self._unwritten.discard(name)
        self._write_after = began + (time.monotonic() - began) / _SHARE_OF_TIME


def _reserved_cells(name: str, record: Record) -> Iterator[tuple[Cell, int]]:
    for arm, segment, group, until in (cell for cells in record.reserved.values() for cell in cells):
        if arm not in record.forgotten_arms and segment not in record.forgotten_segments:
            yield Cell(name, arm, segment, group), until


def _with_reserved(pages: Pages, old: Record) -> Record:
    reserved = {
        block: [
            (c.arm, c.segment, c.group, c.counted_until)
            for c in page.cells
            if c and c.arm and c.counted_until
        ]
        for block, page in pages.items()
    }
    return replace(old, reserved={block: cells for block, cells in reserved.items() if cells})
