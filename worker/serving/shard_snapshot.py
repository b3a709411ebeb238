"""What this process knows of one shard. It runs on the event loop; only the calls to Redis go to threads."""

import asyncio
import math
import time
from collections.abc import Callable

import numpy as np
import structlog

from worker import allocator
from worker.bandit.evidence import Ints
from worker.errors import UnavailableError, UserError
from worker.schema.definitions import Record
from worker.schema.limits import REQUESTS_PER_CALL, LimitError
from worker.serving.chooser import ChooserContext, SegmentChooser
from worker.serving.experiment import Experiment
from worker.store.catalog import Catalog
from worker.store.counts import CELLS_A_BLOCK, Counts, blocks_of, cells_of
from worker.store.follower import Follower, Update
from worker.store.journal import Appended, GapError
from worker.store.lease import BusyError
from worker.store.names import Pages
from worker.store.selections import Flusher

log = structlog.get_logger()
INTERVAL = 0.07
# A chooser takes some 0.3 ms to choose anew. When more than this many have news, only rewards make them do so
# at once. The others go on with what they drew ahead, for up to a second.
_CHOOSERS_A_REFRESH = 16
# A flush costs by its cells, not by its selections. After a large one the next waits, up to half a second.
_CELLS_FLUSHED_A_SECOND, _LONGEST_BETWEEN_FLUSHES = 3000, 0.5
# A flush is refused if ingest has named a cell meanwhile. In a flood of names, reading must not wait for it.
_ROUTINE_ATTEMPTS = 2
# Ingest gets through a backlog in updates of more rows than this. Their memory is given back afterwards.
_LARGE_UPDATE = 20_000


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
        """`on_drop` is called when choosers that were handed out are no longer to be used."""
        self.follower, self._flusher = Follower(catalog, only), Flusher(catalog)
        self._clock, self._context, self._on_drop = (
            clock,
            ChooserContext(clock, np.random.default_rng()),
            on_drop,
        )
        self._caps = catalog.caps()
        self._counts = Counts()
        self.experiments: dict[str, Experiment] = {}
        self._owners: dict[int, Experiment] = {}  # by block
        self._choosers: dict[str, dict[str, SegmentChooser]] = {}
        self._guest_experiments: set[str] = set()
        self._guests: dict[str, int] = {}  # by experiment, its guest arms and segments
        self._guest_count = 0
        self._crowded: set[str] = set()  # the experiments whose guests are to be dropped
        self.read_at = self.due = self._flush_due = 0.0
        self.is_up = self._was_large = False
        self._lock = asyncio.Lock()

    @property
    def is_overdue(self) -> bool:
        return self.due < time.monotonic() and not self._lock.locked()

    def experiment(self, name: str) -> Experiment:
        if name not in self.experiments:
            record = self.follower.catalog[name]  # one that was purged, say, still has a record
            self.experiments[name] = Experiment(name, self._clock, record, self._counts)
            self._guest_experiments.add(name)
        return self.experiments[name]

    def admit_experiment(self, name: str) -> None:
        """A refresh may wait seconds for Redis, and guests must not pile up meanwhile."""
        if len(self._guest_experiments) >= 2 * max(self._caps.experiments, REQUESTS_PER_CALL):
            raise LimitError("requests name new experiments faster than the cap on them allows: try again")
        self.experiment(name)

    def admit_arms(self, experiment: Experiment, names: set[str]) -> set[int]:
        arms, stored = experiment.arms, experiment.tally.arms
        guests = sum(name not in arms and name not in stored for name in names)
        if not self._admit_guests(experiment.name, guests, self._caps.arms):
            raise LimitError("`arms` names new arms faster than the caps on arms and cells allow: try again")
        return set(map(arms.add, names))

    def chooser(self, name: str, segment: str) -> SegmentChooser:
        """A segment past the caps is served as no segment, which is also how its events are counted."""
        experiment, choosers = self.experiments[name], self._choosers.setdefault(name, {})
        if segment and segment not in choosers and segment not in experiment.tally.segments:
            if len(choosers) > 2 * self._caps.segments:
                self._crowded.add(name)
            is_wanted = name not in self._crowded and segment not in experiment.record.forgotten_segments
            segment = segment if is_wanted and self._admit_guests(name, 1, self._caps.arms) else ""
        if segment not in choosers:
            choosers[segment] = SegmentChooser(experiment, segment, self._context)
        return choosers[segment]

    def _admit_guests(self, experiment: str, count: int, cap: int) -> bool:
        """Guests are dropped at the next refresh, so up to twice the caps are let in."""
        guests = self._guests.get(experiment, 0) + count
        if guests > cap:
            self._crowded.add(experiment)
        if guests > 2 * cap or self._guest_count + count > 2 * max(self._caps.cells, cap):
            return False
        self._guests[experiment], self._guest_count = guests, self._guest_count + count
        return True

    async def refresh(self, is_routine: bool = False) -> None:
        """Flushes this process's selections, then reads what is new. A routine one may leave the flush."""
        async with self._lock:
            began, flusher = self._clock(), self._flusher
            due = time.monotonic() + INTERVAL
            is_early = is_routine and time.monotonic() < self._flush_due
            if not is_early and not flusher.waiting and not self.follower.is_rebuilding:
                flusher.begin([each for chooser in self._context.busy for each in chooser.take_unflushed()])
                wait = min(len(flusher.waiting) / _CELLS_FLUSHED_A_SECOND, _LONGEST_BETWEEN_FLUSHES)
                self._flush_due = time.monotonic() + wait
            try:
                self._take(await asyncio.to_thread(self._exchange, is_routine))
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
            self._context.processes = max(self.follower.writers, 1)
            now, is_read_back = self._clock(), self.read_at == began and not flusher.waiting
            for chooser in list(self._context.busy):
                chooser.after_refresh(now, is_read_back)
            self._drop_guests()
            self.due = max(due, time.monotonic() + INTERVAL / 2)

    def _exchange(self, is_routine: bool) -> Update:
        try:
            self._flusher.send(self._clock(), _ROUTINE_ATTEMPTS if is_routine else math.inf)
        except UnavailableError as error:  # a full or read-only Redis can still be read
            if self.is_up and not isinstance(error, BusyError):
                log.warning("Keeping selection counts for later", cause=str(error))
        return self.follower.poll()

    def _take(self, update: Update) -> None:
        self._caps = self.follower.catalog.caps()
        is_large = bool(update.counts) or sum(len(each.deltas) for each in update.entries) > _LARGE_UPDATE
        if self._was_large and not is_large:
            allocator.give_back()
        self._was_large = is_large
        if update.counts:
            self._counts.replace_with(update.counts)
        self._counts.apply(update.entries, update.half_lives)
        for name in update.records.keys() | update.pages.keys():
            self._renew(name, update.records.get(name), update.pages.get(name))
        if update.counts:
            for name, experiment in self.experiments.items():
                experiment.set_pages(experiment.pages)
                self._outdate(name)
        elif update.entries:
            self._note_entries(update.entries)

    def _renew(self, name: str, record: Record | None, pages: Pages | None) -> None:
        experiment = self.experiment(name)
        self._outdate(name)
        if record is not None and record is not experiment.record:
            if record.purge != experiment.record.purge:
                self._start_afresh(experiment)
            experiment.set_record(record)
        if pages is not None:
            for block in experiment.pages.keys() - pages.keys():
                if self._owners.get(block) is experiment:
                    del self._owners[block]
            self._owners |= dict.fromkeys(pages, experiment)
            if not experiment.set_pages(pages):
                self._start_afresh(experiment)
        if experiment.is_cluttered:
            self._crowded.add(name)
        if experiment.exists or experiment.record.paused:
            self._guest_experiments.discard(name)
        else:
            self._drop_experiment(name)

    def _note_entries(self, entries: list[Appended]) -> None:
        """Tells the experiments and the choosers whose counts have changed."""
        # A chooser knows of its own selections already.
        own = [each for each in entries if each.entry.writer == self._flusher.writer]
        news = [each for each in entries if each.entry.writer != self._flusher.writer]
        for experiment in self._owners_of(blocks_of(own)):
            experiment.selections_changed(is_news=False)
        for experiment in self._owners_of(blocks_of([each for each in news if each.entry.writer])):
            experiment.selections_changed(is_news=True)
        for experiment in self._owners_of(blocks_of([each for each in news if not each.entry.writer])):
            experiment.counts_changed()
        if not news or not self._context.busy:
            return
        if len(choosers := self._choosers_of(cells_of(news))) > _CHOOSERS_A_REFRESH:
            recounts = [each for each in news if each.entry.recounted]
            rewarded = [each.deltas["cell"][each.deltas["sums"][:, 1] != 0] for each in news]
            choosers = self._choosers_of(np.concatenate([cells_of(recounts), *rewarded]))
        for chooser in choosers:
            chooser.outdate()

    def _owners_of(self, blocks: Ints) -> set[Experiment]:
        return set(filter(None, map(self._owners.get, blocks.tolist())))

    def _choosers_of(self, cells: Ints) -> list[SegmentChooser]:
        is_changed = np.bincount(cells, minlength=len(self._counts.blocks) * CELLS_A_BLOCK) > 0
        found = []
        for experiment in self._owners_of(np.flatnonzero(is_changed.reshape(-1, CELLS_A_BLOCK).any(1))):
            choosers, segments = self._choosers.get(experiment.name, {}), {""}
            if len(choosers) > ("" in choosers):
                tally = experiment.tally
                places = set(tally.segment[is_changed[tally.numbers]].tolist())
                segments.update(map(tally.segments.listed.__getitem__, places))
            found += [choosers[segment] for segment in segments if segment in choosers]
        return found

    def _outdate(self, name: str) -> None:
        for chooser in self._choosers.get(name, {}).values():
            chooser.outdate()

    def _start_afresh(self, experiment: Experiment) -> None:
        """Drops its guests and its choosers, whose selections are still flushed."""
        self._guest_count -= self._guests.pop(experiment.name, 0)
        experiment.reset_arms()
        if choosers := self._choosers.pop(experiment.name, None):
            for chooser in choosers.values():
                self._flusher.put_aside(chooser.take_unflushed())
                chooser.drop_view()
                self._context.busy.discard(chooser)
            self._on_drop()

    def _drop_experiment(self, name: str) -> None:
        self._start_afresh(self.experiments.pop(name))
        self._guest_experiments.discard(name)

    def _drop_guests(self) -> None:
        if len(self._guest_experiments) > self._caps.experiments:
            for name in list(self._guest_experiments):
                self._drop_experiment(name)
        if self._guest_count > self._caps.cells:
            self._crowded.update(self._guests)
        for name in self._crowded & self.experiments.keys():
            self._start_afresh(self.experiments[name])
        self._crowded.clear()
