"""Which moments of which cells an operator has cut, for many rows at once."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Bools, Ints
from worker.store.counts import CELLS_A_BLOCK
from worker.store.journal import Rows

Spans = tuple[tuple[int, int], ...]


class CutEdges:
    """The starts and ends of all a shard's cuts, in order of block and time."""

    def __init__(self) -> None:
        self._cuts: dict[str, tuple[Spans, list[int]]] = {}
        self._table: NDArray[np.int64] | None = None

    def set(self, experiment: str, cuts: Spans, blocks: Iterable[int]) -> None:
        if self._cuts.pop(experiment, None) or cuts:
            self._table = None
        if cuts:
            self._cuts[experiment] = (cuts, list(blocks))

    def locate(self, deltas: Rows) -> tuple[Ints, Bools]:
        """For each row, the last edge up to its second (0 if there is none), and whether a cut holds it."""
        if not self._cuts:
            return np.zeros(len(deltas), np.intp), np.zeros(len(deltas), bool)
        if self._table is None:
            self._table = self._sorted()
        blocks = (deltas["cell"] // CELLS_A_BLOCK).astype(np.int64)
        at = self._table[0].searchsorted(blocks << 32 | deltas["second"], side="right") - 1
        edge_block, edge = np.divmod(self._table[0, at], 1 << 32)
        return edge * (edge_block == blocks), (self._table[1, at] > 0) & (edge_block == blocks)

    def _sorted(self) -> NDArray[np.int64]:
        rows = [(-1, False)]
        for cuts, blocks in self._cuts.values():
            edges = {edge: any(start <= edge < end for start, end in cuts) for span in cuts for edge in span}
            rows += [(block << 32 | edge, is_cut) for block in blocks for edge, is_cut in edges.items()]
        return np.array(sorted(rows), np.int64).T.copy()
