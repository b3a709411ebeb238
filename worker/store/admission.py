"""The caps: which names get a cell.

An event gives its names a place under the caps for two weeks from its time, and later events renew that.
A name that has been idle for longer takes no place, though its counts stay. Names that have only been
selected have an allowance of their own, as large as the caps, so requests can take nothing from events.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from worker.bandit.evidence import Bools, Ints
from worker.schema.batch import Cell
from worker.schema.definitions import Record
from worker.store.catalog import Catalog
from worker.store.counts import CELLS_A_BLOCK
from worker.store.history import DAY
from worker.store.lease import Lease
from worker.store.names import Named, Names, Page
from worker.store.reservations import Reservations

# A place is renewed once half of it has run out, so a name is idle after one to two weeks without events.
PLACE_SECONDS = 14 * DAY
_OLDEST = 400 * DAY  # older events share their places, so that wrong clocks cannot multiply the caps
# How long a cell keeps its number after its last event has arrived, and after its first selection.
_KEPT_AFTER_EVENTS, _KEPT_FOR_SELECTIONS = 32 * DAY, DAY
_PAGES_A_COMMIT = 1000
Refusal = Literal["", "segments", "arms", "experiments", "cells", "forgotten"]


class Admitted(NamedTuple):
    number: int  # -1 if the cell is refused
    refusal: Refusal = ""  # with a number too, if that is of the same cell without its segment


def place_times(milliseconds: Ints, now: float) -> Ints:
    """The Unix seconds from which events hold their places. One that is undated holds it from now."""
    return np.where(milliseconds > 0, (milliseconds // 1000).clip(int(now) - _OLDEST, int(now)), int(now))


def need_renewal(names: Names, numbers: Ints, times: Ints, now: float) -> Bools:
    counted_until, kept_until = names.until.take(numbers, 0).T
    due: Bools = _is_due(counted_until, kept_until, times, now)
    return due


def _is_due(counted_until: Any, kept_until: Any, moment: Any, now: float) -> Any:
    """For one cell, or for arrays of them."""
    return (counted_until < moment + PLACE_SECONDS // 2) | (kept_until < now + _KEPT_AFTER_EVENTS)


class Admission:
    """Gives cells their numbers. It commits the names that it adds."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._reservations = catalog, Reservations(catalog)

    def of_events(self, lease: Lease, cells: list[Cell], times: list[int], now: float) -> list[Admitted]:
        """It also renews the places of cells that have them."""
        changes = self._begin(lease, now, by_events=True)
        by_day = sorted(range(len(cells)), key=lambda at: times[at] // DAY)
        found = {at: changes.admit(cells[at], times[at]) for at in by_day}
        changes.commit()
        if changes.capped:
            self._reservations.write(changes.capped)
        return [found[at] for at in range(len(cells))]

    def of_selections(self, lease: Lease, cells: list[Cell], now: float) -> list[Admitted]:
        changes = self._begin(lease, now, by_events=False)
        found = [changes.admit(cell, int(now)) for cell in cells]
        changes.commit()
        return found

    def _begin(self, lease: Lease, now: float, by_events: bool) -> "_Changes":
        restoring = _Changes(self._catalog, lease, now, by_events=True)
        for cell, until in self._reservations.missing(now - _KEPT_AFTER_EVENTS).items():
            restoring.hold(cell, None, until)
        restoring.commit()
        return _Changes(self._catalog, lease, now, by_events)


class _Places:
    """The places under one cap, each with the time until which it is held."""

    def __init__(self, cap: int, until: Ints) -> None:
        self._cap, self._until, self._added = cap, until[until > 0], list[int]()
        self._day, self._taken = -1, 0

    def is_full(self, moment: int) -> bool:
        """In a backlog, names of other months take no room from those of this one."""
        if len(self._until) + len(self._added) < self._cap:
            return False
        if moment // DAY != self._day:
            until = np.append(self._until, self._added)
            self._day = moment // DAY
            self._taken = int(((moment < until) & (until <= moment + 2 * PLACE_SECONDS)).sum())
        return self._taken >= self._cap

    def take(self, until: int) -> None:
        self._added.append(until)
        self._taken += 1


class _NamedPlaces(_Places):
    def __init__(self, cap: int, names: list[str], owners: Ints, until: Ints) -> None:
        """From each cell's name, as a place in `names`, and its `until`."""
        by_name = np.zeros(len(names), np.intp)
        np.maximum.at(by_name, owners, until)
        self._by_name = dict(zip(names, by_name.tolist(), strict=True))
        super().__init__(cap, by_name)

    def holds(self, name: str, moment: int) -> bool:
        return self._by_name.get(name, 0) > moment

    def refuses(self, name: str, moment: int) -> bool:
        return not self.holds(name, moment) and self.is_full(moment)

    def give(self, name: str, moment: int, until: int) -> None:
        if not self.holds(name, moment):
            self.take(until)
        self._by_name[name] = max(self._by_name.get(name, 0), until)


class _Changes:
    """One batch's changes to the names."""

    def __init__(self, catalog: Catalog, lease: Lease, now: float, by_events: bool) -> None:
        self._catalog, self._lease, self._now, self._by_events = catalog, lease, int(now), by_events
        self._names, self._caps = catalog.names, catalog.caps()
        # The pages that it has changed: their experiments, and their cells.
        self._changed: dict[int, tuple[str, list[Named | None]]] = {}
        self._numbers: dict[Cell, int] = {}
        self._free_numbers: dict[str, Iterator[int]] = {}
        self._free_blocks = (block for block in count() if block not in self._names.pages)
        self._places: dict[str, tuple[_NamedPlaces, _NamedPlaces]] = {}
        # The experiments in which a cap has refused a name; None stands for all of the shard's.
        self.capped: set[str | None] = set()

    def admit(self, cell: Cell, moment: int) -> Admitted:
        record, (name, arm, segment, _) = self._catalog[cell.experiment], cell
        if arm in record.forgotten_arms:
            return Admitted(-1, "forgotten")
        if segment in record.forgotten_segments:
            return self.admit(cell._replace(segment=""), moment)
        number = self._numbers.get(cell, self._names.numbers.get(cell))
        named = None if number is None else self._named(number)
        if number is not None and not self._by_events:
            return Admitted(number)
        if (
            named
            and number is not None
            and not _is_due(named.counted_until, named.kept_until, moment, self._now)
        ):
            return Admitted(number)
        arms, segments = self._places_in(name)
        until = moment + (PLACE_SECONDS if self._by_events else _KEPT_FOR_SELECTIONS)
        if not named or named.counted_until <= moment:
            if refusal := self._refusal(cell, record, moment):
                self.capped.add(name if refusal in ("arms", "segments") else None)
                if not segment:
                    return Admitted(-1, refusal)
                number, other = self.admit(cell._replace(segment=""), moment)
                return Admitted(number, other or "segments")
            self._cells.take(until)
        arms.give(arm, moment, until)
        if segment:
            segments.give(segment, moment, until)
        if not record.definition:
            self._experiments.give(name, moment, until)
        return Admitted(self.hold(cell, number, until if self._by_events else 0))

    def commit(self) -> None:
        changed, self._changed = list(self._changed.items()), {}
        for at in range(0, len(changed), _PAGES_A_COMMIT):
            pages: dict[int, Page | None] = {}
            for block, (name, cells) in changed[at : at + _PAGES_A_COMMIT]:
                record = self._catalog[name]
                page = self._names.pages.get(block) or Page(name, record.purge, record.counting_rules, ())
                pages[block] = replace(page, cells=tuple(cells))
            self._catalog.write_names(self._lease, pages)

    def _refusal(self, cell: Cell, record: Record, moment: int) -> Refusal:
        """A declared arm is never refused, whatever else has flooded the store. It may lose its segment."""
        arms, segments = self._places_in(cell.experiment)
        is_full = self._cells.is_full(moment)
        if cell.segment and (is_full or segments.refuses(cell.segment, moment)):
            return "cells" if is_full else "segments"
        if cell.arm in record.arms or arms.holds(cell.arm, moment):
            return ""
        if is_full:
            return "cells"
        if arms.is_full(moment):
            return "arms"
        return (
            "experiments"
            if not record.definition and self._experiments.refuses(cell.experiment, moment)
            else ""
        )

    def _until(self, counted_until: Ints, kept_until: Ints) -> Ints:
        return counted_until if self._by_events else kept_until * (counted_until == 0)

    @cached_property
    def _cells(self) -> _Places:
        return _Places(self._caps.cells, self._until(*self._names.until.T))

    @cached_property
    def _experiments(self) -> _NamedPlaces:
        undeclared = [name for name in self._names.live if not self._catalog[name].definition]
        owned = [(at, block) for at, name in enumerate(undeclared) for block in self._names.live[name]]
        owners, blocks = np.array(owned, np.intp).reshape(-1, 2).T
        until = self._until(*self._names.until.T).reshape(-1, CELLS_A_BLOCK).max(1)
        return _NamedPlaces(self._caps.experiments, undeclared, owners, until[blocks])

    def _places_in(self, experiment: str) -> tuple[_NamedPlaces, _NamedPlaces]:
        """Those of its arms, and those of its segments."""
        if experiment not in self._places:
            index = self._names.index(experiment)
            until = self._until(index.counted_until, index.kept_until)
            self._places[experiment] = (
                _NamedPlaces(self._caps.arms, index.arms.listed, index.arm, until),
                _NamedPlaces(
                    self._caps.segments, index.segments.listed, index.segment, until * (index.segment > 0)
                ),
            )
        return self._places[experiment]

    def _named(self, number: int) -> Named | None:
        block, slot = divmod(number, CELLS_A_BLOCK)
        return (
            self._changed[block][1][slot] if block in self._changed else self._names.pages[block].cells[slot]
        )

    def hold(self, cell: Cell, number: int | None, counted_until: int) -> int:
        """Gives the cell a number if it has none, and writes down for how long."""
        if number is None:
            if cell.experiment not in self._free_numbers:
                self._free_numbers[cell.experiment] = self._unused_numbers(cell.experiment)
            number = self._numbers[cell] = next(self._free_numbers[cell.experiment])
        block, slot = divmod(number, CELLS_A_BLOCK)
        if block not in self._changed:
            page = self._names.pages.get(block)
            self._changed[block] = (cell.experiment, list(page.cells) if page else [None] * CELLS_A_BLOCK)
        old = self._named(number)
        kept = _KEPT_AFTER_EVENTS + PLACE_SECONDS // 2 if counted_until else _KEPT_FOR_SELECTIONS
        counted_until = max(counted_until, old.counted_until if old else 0)
        self._changed[block][1][slot] = Named(*cell[1:], counted_until, self._now + kept)
        return number

    def _unused_numbers(self, experiment: str) -> Iterator[int]:
        for block, page in self._names.live.get(experiment, {}).items():
            if not all(page.cells):
                yield from (block * CELLS_A_BLOCK + slot for slot, cell in enumerate(page.cells) if not cell)
        for block in self._free_blocks:
            yield from range(block * CELLS_A_BLOCK, (block + 1) * CELLS_A_BLOCK)
