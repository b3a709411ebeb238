"""Bringing blocks into line with what an operator has said since they were counted.

After a cut or a new half-life their sums are worked out again from the history. After a `forget` their cells
lose those names, and after a purge they are freed. A page says under which rules its block was counted, so
the work that is left can always be told from the store, and any process may do it.
"""

import time

import numpy as np
from msgspec.structs import replace

from worker.bandit.evidence import Ints
from worker.schema.definitions import Record
from worker.store import history, journal, publish
from worker.store.catalog import Catalog
from worker.store.counts import CELLS_A_BLOCK, TOTALS, Counts, cells_in
from worker.store.fold import Fold
from worker.store.history import FOREVER
from worker.store.journal import Entry
from worker.store.lease import Lease
from worker.store.names import Named, Page
from worker.store.session import hdel

BLOCKS_A_COMMIT = 8
_SECONDS_A_STEP = 0.1


def fold_all(catalog: Catalog, lease: Lease) -> None:
    """Afterwards the stored counts, the history and the documented hashes hold every delta."""
    for _ in range(2 if lease.meta.get("publishing") else 1):  # one that stopped halfway is finished first
        publishing = publish.Publishing(catalog, lease)
        while publishing.step(lease):
            pass
    fold = Fold(catalog, lease)
    while fold.step(lease):
        pass


def step(catalog: Catalog, only: str | None = None) -> bool:
    """Does some of the work. It runs on a full Redis too, since a purge is what makes room. True if more."""

    def left() -> set[str]:
        return catalog.names.outdated if only is None else catalog.names.outdated & {only}

    with catalog.leased(even_if_full=True) as lease:
        if left():
            fold_all(catalog, lease)
        until = time.monotonic() + _SECONDS_A_STEP
        while left() and time.monotonic() < until:
            name = min(left())
            record, pages = catalog[name], catalog.names.owned_by(name).items()
            if purged := [block for block, page in pages if page.purge != record.purge]:
                free(catalog, lease, cells_in(purged[:BLOCKS_A_COMMIT]))
            else:
                blocks = [block for block, page in pages if page.counting_rules != record.counting_rules]
                _recount(catalog, lease, name, sorted(blocks[:BLOCKS_A_COMMIT]))
        return bool(left())


def _entry(counts: Counts, blocks: list[int], freed: list[int]) -> Entry:
    recounted = {block: journal.pack(counts.blocks[block : block + 1]) for block in blocks}
    return Entry(time.time(), recounted=recounted, freed=freed)


def free(catalog: Catalog, lease: Lease, cells: Ints) -> None:
    """Drops all that is stored of these cells, so that their numbers can be used again. Fold first."""
    blocks, slots = np.divmod(cells, CELLS_A_BLOCK)
    counts, touched, gone = Counts(), np.unique(blocks).tolist(), set(cells.tolist())
    counts.load(lease.session, touched)
    counts.blocks["sums"][blocks, slots] = 0
    pages: dict[int, Page | None] = {}
    for block in touched:
        page = catalog.names.pages[block]
        left = tuple(
            None if at in gone else cell for at, cell in enumerate(page.cells, block * CELLS_A_BLOCK)
        )
        pages[block] = replace(page, cells=left) if any(left) else None
        counts.blocks["delays"][block] *= any(left)
    history.delete(lease, cells)
    lease.writes.append(journal.append(lease.keys, _entry(counts, touched, cells.tolist())))
    catalog.write_names(lease, pages)


def _recount(catalog: Catalog, lease: Lease, experiment: str, blocks: list[int]) -> None:
    counts, names, record, now = Counts(), catalog.names, catalog[experiment], lease.now
    counts.load(lease.session, blocks)
    before = counts.blocks["sums"][blocks][..., TOTALS]
    counts.blocks["sums"][blocks] = 0
    for period, buckets in history.read(lease.session, blocks):
        buckets = buckets.compress(~catalog.cut_edges.locate(buckets)[1])
        if period.width != FOREVER:
            buckets["second"] = history.middles(buckets, period.width, now)
        counts.add(buckets, now, names.half_lives)
    change = (counts.blocks["sums"][blocks][..., TOTALS] - before).reshape(-1, 3)
    deltas = journal.deltas_of(cells_in(blocks), np.zeros(len(change), np.intp), *change.T, 0)
    publish.add(lease, publish.by_arm(names, deltas.compress(change.any(1))))
    lease.writes.append(journal.append(lease.keys, _entry(counts, blocks, [])))

    old_pages = {block: names.pages[block] for block in blocks}
    arms = {cell.arm for page in old_pages.values() for cell in page.cells if cell} & record.forgotten_arms
    for key in lease.keys.by_arm(experiment):
        lease.writes += hdel(key, list(arms))
    catalog.write_names(lease, {block: _revised(page, record) for block, page in old_pages.items()})


def _revised(page: Page, record: Record) -> Page:
    """A forgotten cell loses its name. It keeps its number for now: the join state may still hold it."""

    def revised(cell: Named) -> Named:
        if cell.arm in record.forgotten_arms:
            return Named("", "", "", 0, cell.kept_until)
        if cell.segment in record.forgotten_segments:  # it has been counted, but long ago for the caps
            return cell._replace(segment="", counted_until=min(cell.counted_until, 1))
        return cell

    cells = tuple(cell and revised(cell) for cell in page.cells)
    return replace(page, counting_rules=record.counting_rules, cells=cells)
