"""Which cell each number stands for. The names of one block's cells are stored together, as a *page*."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Floats, Ints
from worker.schema.batch import Cell, Numbering
from worker.schema.definitions import Record
from worker.store.counts import CELLS_A_BLOCK


class Named(NamedTuple):
    """One cell. Its arm is empty once that was forgotten, and two cells may have the same names."""

    arm: str
    segment: str
    group: str
    # It takes a place under the caps until this event time; 0 if it has only been selected.
    counted_until: int = 0
    # Its number may be given to another cell after this moment.
    kept_until: int = 0


class Page(msgspec.Struct, frozen=True, array_like=True, gc=False):
    experiment: str
    purge: int  # the block is garbage once the experiment has had another
    counting_rules: int  # those under which its sums were counted
    cells: tuple[Named | None, ...]


Pages = dict[int, Page]  # by block
decode_page = msgspec.msgpack.Decoder(Page).decode
_UNUSED = (-1, -1, 0, 0, 0)


def extends(pages: Pages, old_pages: Pages) -> bool:
    """Whether each cell of the old pages is still there, under the same names."""
    for block, old in old_pages.items():
        if (page := pages.get(block)) is not old and (
            page is None
            or (page.experiment, page.purge) != (old.experiment, old.purge)
            or any(
                was and (not now or was[:3] != now[:3])
                for was, now in zip(old.cells, page.cells, strict=True)
            )
        ):
            return False
    return True


class CellIndex:
    """One experiment's cells in arrays."""

    def __init__(self) -> None:
        self.pages: Pages = {}
        self.arms, self.segments = Numbering(), Numbering([""])
        self._slots: dict[int, Ints] = {}
        # By cell: its number in the shard, its places in `arms` and `segments`, and the rest of `Named`.
        self.numbers = self.arm = self.segment = self.is_holdout = np.zeros(0, np.intp)
        self.counted_until = self.kept_until = np.zeros(0, np.intp)

    def grow_to(self, pages: Pages) -> None:
        """The pages must extend the present ones."""
        if pages is self.pages or not pages:
            return
        add_arm, add_segment = self.arms.add, self.segments.add
        for block, page in pages.items():
            if page is not self.pages.get(block):
                rows = [
                    (add_arm(cell.arm), add_segment(cell.segment), bool(cell.group), *cell[3:])
                    if cell and cell.arm
                    else _UNUSED
                    for cell in page.cells
                ]
                slots = np.column_stack([block * CELLS_A_BLOCK + np.arange(CELLS_A_BLOCK), rows])
                self._slots[block] = slots[slots[:, 1] >= 0]
        self.pages = pages
        columns = np.concatenate(list(self._slots.values())).T.copy()
        self.numbers, self.arm, self.segment, self.is_holdout, self.counted_until, self.kept_until = columns


class Names:
    """A shard's pages, and what follows from them and from the experiments' records."""

    def __init__(self) -> None:
        self.pages: Pages = {}
        # By experiment: its pages since its last purge. They are replaced, never changed in place.
        self.live: dict[str, Pages] = {}
        self.numbers: dict[Cell, int] = {}
        # Grows when a number that was handed out may no longer stand for the same cell.
        self.generation = 0
        # The experiments that have a block to be recounted or to be freed.
        self.outdated: set[str] = set()
        # By cell, `counted_until` and `kept_until`; and by block, the half-life.
        self.until: NDArray[np.int64] = np.zeros((0, 2), np.int64)
        self.half_lives: Floats = np.zeros(0)
        self._owned: dict[str, Pages] = {}
        self._indexes: dict[str, CellIndex] = {}

    def __getitem__(self, cell: int) -> Cell | None:
        """None for a number that is free, or of a purged experiment."""
        block, slot = divmod(cell, CELLS_A_BLOCK)
        if (page := self.pages.get(block)) and block in self.live.get(page.experiment, ()):
            return (named := page.cells[slot]) and Cell(page.experiment, *named[:3])
        return None

    def names_of(self, cell: int) -> Cell:
        return self[cell] or Cell()

    def owned_by(self, experiment: str) -> Pages:
        """Its pages, those from before a purge among them."""
        return self._owned.get(experiment, {})

    def index(self, experiment: str) -> CellIndex:
        if not (pages := self.live.get(experiment)):
            return CellIndex()
        index = self._indexes.setdefault(experiment, CellIndex())
        index.grow_to(pages)
        return index

    def update(
        self, pages: dict[int, Page | None], experiments: Iterable[str], record_of: Callable[[str], Record]
    ) -> set[str]:
        """Takes in changed pages, and the `experiments` whose records changed. Returns all that changed."""
        changed = set(experiments)
        for block, page in pages.items():
            if old := self.pages.pop(block, None):
                del self._owned[old.experiment][block]
                changed.add(old.experiment)
            if page:
                self.pages[block] = self._owned.setdefault(page.experiment, {})[block] = page
                changed.add(page.experiment)
        self._reserve(max(pages, default=-1) + 1)
        now_live = {name: self._sort_out(name, record_of(name)) for name in changed}
        # All that has gone is dropped first, since a block may have moved to another experiment.
        for name, live in now_live.items():
            if not extends(live, self.live.get(name, {})):
                self._drop(name)
        for name, live in now_live.items():
            self._add(name, live)
            self.half_lives[list(live)] = record_of(name).half_life
        return changed

    def _reserve(self, blocks: int) -> None:
        if (missing := blocks - len(self.half_lives)) > 0:
            self.half_lives = np.append(self.half_lives, np.full(missing, np.inf))
            self.until = np.concatenate([self.until, np.zeros((missing * CELLS_A_BLOCK, 2), np.int64)])

    def _sort_out(self, name: str, record: Record) -> Pages:
        """Returns the experiment's live pages, and notes whether any of its blocks needs work."""
        if not (owned := self.owned_by(name)):
            self._owned.pop(name, None)
        rules = (record.purge, record.counting_rules)
        is_current = all((page.purge, page.counting_rules) == rules for page in owned.values())
        (self.outdated.discard if is_current else self.outdated.add)(name)
        return {block: page for block, page in sorted(owned.items()) if page.purge == record.purge}

    def _drop(self, name: str) -> None:
        self.generation += 1
        self._indexes.pop(name, None)
        for block, page in self.live.pop(name).items():
            self.until[block * CELLS_A_BLOCK :][:CELLS_A_BLOCK] = 0
            for named in filter(None, page.cells):
                self.numbers.pop(Cell(name, *named[:3]), None)

    def _add(self, name: str, live: Pages) -> None:
        old = self.live.get(name, {})
        for block, page in live.items():
            if page is not old.get(block):
                first = block * CELLS_A_BLOCK
                self.until[first : first + CELLS_A_BLOCK] = [
                    cell[3:] if cell and cell.arm else (0, 0) for cell in page.cells
                ]
                for number, named in enumerate(page.cells, first):
                    if named and named.arm:
                        self.numbers.setdefault(Cell(name, *named[:3]), number)
        if live:
            self.live[name] = live
