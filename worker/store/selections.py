"""Writing a serving process's selections, so that each counts once however often it is sent."""

from collections import deque
from itertools import count
from typing import Any, NamedTuple

from worker.store.catalog import Catalog, new_token

_PAGE = 250


class Selected(NamedTuple):
    experiment: str
    segment: str
    arm: str
    selections: int
    # The arm's pending pulls as this process saw them: their mark, its impressions, and how many settled.
    mark: float
    impressions: float
    settled: float


class Flusher:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._writer = new_token()
        self._numbers = count(1)
        self.waiting: deque[tuple[int, list[Selected]]] = deque()

    def add(self, selected: list[Selected]) -> None:
        for start in range(0, len(selected), _PAGE):
            self.waiting.append((next(self._numbers), selected[start : start + _PAGE]))

    def send(self, now: float) -> None:
        """A page that fails stays, to be sent again under the same number."""
        shard = self._catalog.shard
        while self.waiting:
            number, page = self.waiting[0]
            experiments: dict[str, dict[str, Any]] = {}
            for name, segment, arm, *numbers in page:
                record = self._catalog[str(name)]
                said = {"name": name, "declared": record.definition is not None, "cells": []}
                experiments.setdefault(str(name), said)["cells"].append(
                    (arm, segment, "", arm in record.arms, *numbers)
                )
            arguments = {"writer": self._writer, "number": number, "now": now, "caps": self._catalog.caps()}
            shard.run(
                "flush", arguments | {"experiments": list(experiments.values())}, experiments=experiments
            )
            self.waiting.popleft()
