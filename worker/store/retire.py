"""Freeing the numbers of cells that are no longer in use."""

import time
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from worker.store import journal
from worker.store.catalog import Catalog
from worker.store.counts import CELLS_A_BLOCK
from worker.store.names import Page

_CELLS_A_STEP = 5000


def retire(catalog: Catalog) -> Iterator[None]:
    """Drops the cells that were selected a day ago and have had no event since, unless their arm is declared."""
    while True:
        with catalog.leased() as lease:
            if not (cells := _only_selected(catalog, time.time())[:_CELLS_A_STEP]):
                return
            pages: dict[int, Page | None] = {}
            gone = set(cells)
            for block in {cell // CELLS_A_BLOCK for cell in cells}:
                page = catalog.names.pages[block]
                left = tuple(
                    None if at in gone else cell for at, cell in enumerate(page.cells, block * CELLS_A_BLOCK)
                )
                pages[block] = replace(page, cells=left) if any(left) else None
            lease.writes.append(journal.append(lease.keys, journal.Entry(time.time(), freed=cells)))
            catalog.write_names(lease, pages)
        yield


def _only_selected(catalog: Catalog, now: float) -> list[int]:
    counted_until, kept_until = catalog.names.until.T
    expired = np.flatnonzero((counted_until == 0) & (kept_until > 0) & (kept_until < now)).tolist()
    named = ((number, catalog.names[number]) for number in expired)
    return [number for number, cell in named if cell and cell.arm not in catalog[cell.experiment].arms]
