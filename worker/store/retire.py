"""Freeing the numbers of cells that nothing can refer to any more.

Those are the cells that were selected a day ago and have had no event since, unless their arm is declared;
and the cells of forgotten arms, once the join state can no longer name them.
"""

import time
from collections.abc import Iterator
from itertools import islice

import numpy as np

from worker.store import recount
from worker.store.catalog import Catalog
from worker.store.counts import CELLS_A_BLOCK


def retire(catalog: Catalog) -> Iterator[None]:
    with catalog.lock:
        blocks = [
            block for block in catalog.names.pages if _expired(catalog, block, time.time(), time.time())
        ]
    remaining = iter(blocks)
    while some := list(islice(remaining, recount.BLOCKS_A_COMMIT)):
        with catalog.leased() as lease:
            read_to = int(lease.meta.get("watermark", 0)) - 2 * catalog.windows.longest_since(0)
            if cells := [cell for block in some for cell in _expired(catalog, block, time.time(), read_to)]:
                recount.fold_all(catalog, lease)
                recount.free(catalog, lease, np.array(cells))
        yield


def _expired(catalog: Catalog, block: int, now: float, read_to: float) -> list[int]:
    """`read_to` is a moment from before which no join state is left."""
    if not (page := catalog.names.pages.get(block)):
        return []
    declared = catalog[page.experiment].arms
    return [
        number
        for number, cell in enumerate(page.cells, block * CELLS_A_BLOCK)
        if cell
        and not cell.counted_until
        and cell.kept_until < (now if cell.arm else read_to)
        and cell.arm not in declared
    ]
