"""What this process knows of one shard. It runs on the event loop; only the calls to Redis go to threads."""

import asyncio
import time
from collections.abc import Callable

import numpy as np
import structlog

from worker.bandit.evidence import Ints
from worker.errors import UnavailableError, UserError
from worker.schema.definitions import Record
from worker.schema.limits import LimitError
from worker.serving.desk import Desk, Office
from worker.serving.experiment import Experiment
from worker.serving.tally import Tally
from worker.store.catalog import Catalog
from worker.store.counts import CELLS_A_BLOCK, Counts, cells_of
from worker.store.follower import Follower, Update
from worker.store.journal import Appended, GapError
from worker.store.lease import BusyError
from worker.store.names import Pages, extends
from worker.store.selections import Flusher

log = structlog.get_logger()
INTERVAL = 0.1
# A desk takes some 0.3 ms to choose anew. When more than this many have news, only rewards make them do so
# at once. The others go on with what they drew ahead, for up to a second.
_DESKS_A_REFRESH = 16


class ShardSnapshot:
    """A shard that is down holds up no other.

    Requests may name experiments, arms and segments that the store does not know. Those are *guests*. When
    there are more of them than the caps allow, they are all dropped, and those still in use come back.
    """

    def __init__(
        self,
        catalog: Catalog,
        clock: Callable[[], float],
        on_drop: Callable[[], None],
        only: str | None = None,
    ) -> None:
        """`on_drop` is called when desks that were handed out are no longer to be used."""
        self.follower, self._flusher = Follower(catalog, only), Flusher(catalog)
        self._clock, self._office, self._on_drop = clock, Office(clock, np.random.default_rng()), on_drop
        self._caps = catalog.caps()
        self._counts = Counts()
        self.experiments: dict[str, Experiment] = {}
        self._owners: dict[int, Experiment] = {}  # by block
        self._desks: dict[str, dict[str, Desk]] = {}
        self._guest_experiments: set[str] = set()
        self._guests: dict[str, int] = {}  # by experiment, its guest arms and segments
        self._guest_count = 0
        self._crowded: set[str] = set()  # the experiments whose guests are to be dropped
        self.read_at, self.due = 0.0, 0.0
        self.is_up = False
        self._lock = asyncio.Lock()

    @property
    def is_overdue(self) -> bool:
        return self.due < time.monotonic() and not self._lock.locked()

    def experiment(self, name: str) -> Experiment:
        if name not in self.experiments:
            self.experiments[name] = Experiment(name, self._clock, Tally(self._counts))
            self._guest_experiments.add(name)
        return self.experiments[name]

    def admit_arms(self, experiment: Experiment, names: set[str]) -> set[int]:
        arms = experiment.tally.arms
        if not self._admit_guests(experiment.name, len(names.difference(arms)), self._caps.arms):
            raise LimitError("`arms` names new arms faster than the caps on arms and cells allow: try again")
        return set(map(arms.add, names))

    def desk(self, name: str, segment: str) -> Desk:
        """A segment past the caps is served as no segment, which is also how its events are counted."""
        experiment, desks = self.experiments[name], self._desks.setdefault(name, {})
        if segment and segment not in desks and segment not in experiment.tally.segments:
            if len(desks) > 2 * self._caps.segments:
                self._crowded.add(name)
            is_wanted = name not in self._crowded and segment not in experiment.record.forgotten_segments
            segment = segment if is_wanted and self._admit_guests(name, 1, self._caps.arms) else ""
        if segment not in desks:
            desks[segment] = Desk(experiment, segment, self._office)
        return desks[segment]

    def _admit_guests(self, experiment: str, count: int, cap: int) -> bool:
        """Guests are dropped at the next refresh, so up to twice the caps are let in."""
        guests = self._guests.get(experiment, 0) + count
        if guests > cap:
            self._crowded.add(experiment)
        if guests > 2 * cap or self._guest_count + count > 2 * max(self._caps.cells, cap):
            return False
        self._guests[experiment], self._guest_count = guests, self._guest_count + count
        return True

    async def refresh(self) -> None:
        """Flushes this process's selections, then reads what is new."""
        async with self._lock:
            began, flusher = self._clock(), self._flusher
            if not flusher.waiting and not self.follower.is_rebuilding:
                flusher.waiting = [
                    selected for desk in self._office.busy for selected in desk.take_unflushed()
                ]
            try:
                self._take(await asyncio.to_thread(self._exchange))
            except GapError:  # the next refresh starts again from the stored counts
                pass
            except (UnavailableError, UserError) as error:
                log.warning("Selecting from the last snapshot", cause=str(error))
                self.is_up = False
            else:
                self.is_up = True
                if self.follower.is_rebuilding:
                    log.warning(
                        "Redis has lost writes; selecting from the last snapshot until ingest catches up"
                    )
                else:
                    self.read_at = began
            self._office.processes = max(self.follower.writers, 1)
            for desk in list(self._office.busy):
                desk.tidy(self.read_at == began and not flusher.waiting)
            self._drop_guests()
            self.due = time.monotonic() + INTERVAL

    def _exchange(self) -> Update:
        try:
            self._flusher.send(self._clock())
        except UnavailableError as error:  # a full or read-only Redis can still be read
            if self.is_up and not isinstance(error, BusyError):
                log.warning("Keeping selection counts for later", cause=str(error))
        return self.follower.poll()

    def _take(self, update: Update) -> None:
        self._caps = self.follower.catalog.caps()
        if update.counts:
            self._counts.replace_with(update.counts)
        self._counts.apply(update.entries, update.half_lives)
        for name in update.records.keys() | update.pages.keys():
            self._renew(name, update.records.get(name), update.pages.get(name))
        if update.counts:
            for name, experiment in self.experiments.items():
                experiment.renew(experiment.record, experiment.tally)
                self._outdate(name)
        elif update.entries:
            self._note_entries(update.entries)

    def _renew(self, name: str, record: Record | None, pages: Pages | None) -> None:
        experiment = self.experiment(name)
        record, tally = experiment.record if record is None else record, experiment.tally
        self._outdate(name)
        if pages is not None:
            for block in tally.pages.keys() - pages.keys():
                if self._owners.get(block) is experiment:
                    del self._owners[block]
            self._owners |= dict.fromkeys(pages, experiment)
            if not extends(pages, tally.pages):
                tally = self._new_tally(name)
            tally.grow_to(pages)
        if record is not experiment.record or tally is not experiment.tally:
            experiment.renew(record, tally)
        experiment.changed()
        if experiment.exists or record.paused:
            self._guest_experiments.discard(name)
        else:
            self._drop_experiment(name)

    def _note_entries(self, entries: list[Appended]) -> None:
        """Tells the experiments and the desks whose counts have changed."""
        for block in np.flatnonzero(np.bincount(cells_of(entries) // CELLS_A_BLOCK)).tolist():
            if experiment := self._owners.get(block):
                experiment.changed()
        if not self._office.busy:
            return
        # A desk knows of its own selections already.
        news = [each for each in entries if each.entry.writer != self._flusher.writer]
        if len(desks := self._desks_of(cells_of(news))) > _DESKS_A_REFRESH:
            recounts = [each for each in news if each.entry.recounted]
            rewarded = [each.deltas["cell"][each.deltas["sums"][:, 1] != 0] for each in news]
            desks = self._desks_of(np.concatenate([cells_of(recounts), *rewarded]))
        for desk in desks:
            desk.outdate()

    def _desks_of(self, cells: Ints) -> list[Desk]:
        is_changed = np.bincount(cells, minlength=len(self._counts.blocks) * CELLS_A_BLOCK) > 0
        blocks = np.flatnonzero(is_changed.reshape(-1, CELLS_A_BLOCK).any(1)).tolist()
        found = []
        for experiment in {self._owners[block] for block in blocks if block in self._owners}:
            desks, tally, segments = self._desks.get(experiment.name, {}), experiment.tally, {""}
            if len(desks) > ("" in desks):
                segments.update(
                    map(
                        tally.segments.listed.__getitem__,
                        set(tally.segment[is_changed[tally.numbers]].tolist()),
                    )
                )
            found += [desks[segment] for segment in segments if segment in desks]
        return found

    def _outdate(self, name: str) -> None:
        for desk in self._desks.get(name, {}).values():
            desk.outdate()

    def _new_tally(self, name: str) -> Tally:
        """One without guests. The experiment gets new desks too; the old ones still flush what they chose."""
        self._guest_count -= self._guests.pop(name, 0)
        for desk in self._desks.pop(name, {}).values():
            desk.drop_view()
        self._on_drop()
        return Tally(self._counts)

    def _drop_experiment(self, name: str) -> None:
        self._new_tally(name)
        self._guest_experiments.discard(name)
        del self.experiments[name]

    def _drop_guests(self) -> None:
        if len(self._guest_experiments) > self._caps.experiments:
            for name in list(self._guest_experiments):
                self._drop_experiment(name)
        for name in list(self._guests if self._guest_count > self._caps.cells else self._crowded):
            if experiment := self.experiments.get(name):
                tally = self._new_tally(name)
                tally.grow_to(experiment.tally.pages)
                experiment.renew(experiment.record, tally)
        self._crowded.clear()
