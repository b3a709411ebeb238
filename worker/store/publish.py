"""The two documented hashes of each experiment: impressions by arm, and reward sums by arm.

They are for people and other programs. They follow the journal with a cursor of their own, about once a
second. An experiment's two hashes change in one transaction, together with that cursor.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

import msgspec
import numpy as np

from worker.bandit.groups import sums_by
from worker.store import journal
from worker.store.catalog import Catalog
from worker.store.counts import CELLS_A_BLOCK
from worker.store.lease import Lease
from worker.store.names import Names
from worker.store.session import StaleError, hset

ByArm = dict[str, tuple[float, float]]  # what to add to each arm's impressions and reward sum
_ARMS_A_STEP, _ARMS_AN_EXPERIMENT = 4000, 10
_LARGEST_EXACT = 2**53


class Publishing:
    """Publishes the entries that the journal has when it is made. Call `step` until it returns False."""

    def __init__(self, catalog: Catalog, lease: Lease) -> None:
        self._catalog, self._cursor = catalog, _cursor(lease)
        entries: Iterable[journal.Appended] = journal.read_after(lease.session, int(lease.meta["published"]))
        # One that stopped halfway has left how far it was going, and the last experiment that it did.
        self._to, done = msgspec.json.decode(lease.meta.get("publishing") or '[0, ""]')
        entries = list(takewhile(lambda each: not done or each.id <= self._to, entries))
        self._to = entries[-1].id if entries else 0
        deltas = journal.concatenate([each.deltas for each in entries], journal.DELTA)
        added = by_arm(catalog.names, deltas).items()
        self._left = sorted((name, catalog[name].purge, arms) for name, arms in added if name > done)[::-1]

    def step(self, lease: Lease) -> bool:
        if not self._to:
            return False
        if _cursor(lease) != self._cursor or not journal.holds(lease.session, self._to):
            raise StaleError("another process has published meanwhile, or Redis has lost entries")
        some, work, name = {}, 0, ""
        while self._left and work < _ARMS_A_STEP:
            name, purge, arms = self._left.pop()
            if self._catalog[name].purge == purge:
                some[name], work = arms, work + len(arms) + _ARMS_AN_EXPERIMENT
        add(lease, some)
        if self._left:
            lease.writes.append(
                ("HSET", lease.keys["meta"], "publishing", msgspec.json.encode((self._to, name)))
            )
        else:
            lease.writes.append(("HSET", lease.keys["meta"], "publishing", "", "published", self._to))
        lease.commit()
        self._cursor = _cursor(lease)
        return bool(self._left)


def _cursor(lease: Lease) -> tuple[str, str]:
    return lease.meta["published"], lease.meta.get("publishing", "")


def by_arm(names: Names, deltas: journal.Rows) -> dict[str, ByArm]:
    """The deltas' sums by experiment and arm. Purged and forgotten cells are left out."""
    cells = np.flatnonzero(np.bincount(deltas["cell"]))
    sums = sums_by(deltas["cell"], deltas["sums"][:, :2], int(cells.max(initial=-1)) + 1)[cells]
    found: dict[str, ByArm] = defaultdict(dict)
    blocks, slots = np.divmod(cells, CELLS_A_BLOCK)
    current, named, arms = -1, None, ByArm()
    for block, slot, shown, earned in zip(blocks.tolist(), slots.tolist(), *sums.T.tolist(), strict=True):
        if block != current:
            current, page = block, names.pages.get(block)
            named = page.cells if page and block in names.live.get(page.experiment, ()) else None
            arms = found[page.experiment] if page and named else arms
        if named and (cell := named[slot]) and (arm := cell.arm):
            before = arms.get(arm)
            arms[arm] = (before[0] + shown, before[1] + earned) if before else (shown, earned)
    return {name: arms for name, arms in found.items() if arms}


def add(lease: Lease, added: dict[str, ByArm]) -> None:
    """Stages the writes. An arm is in both hashes or in neither."""
    keys = [lease.keys.by_arm(name) for name in added]
    paid = [[arm for arm, (_, earned) in arms.items() if earned] for arms in added.values()]
    reads = [("HMGET", key, *arms) for (key, _), arms in zip(keys, added.values(), strict=True)]
    reads += [("HMGET", key, *arms) for (_, key), arms in zip(keys, paid, strict=True) if arms]
    replies = iter(lease.session.pipeline(*reads))
    stored_impressions = [next(replies) for _ in added]
    for (shown_key, earned_key), arms, stored, its_paid in zip(
        keys, added.values(), stored_impressions, paid, strict=True
    ):
        shown = [int(old or 0) + int(new) for old, (new, _) in zip(stored, arms.values(), strict=True)]
        earned: dict[str, float] = {}
        if None in stored:
            earned = {arm: 0 for arm, old in zip(arms, stored, strict=True) if old is None}
        for arm, old in zip(its_paid, next(replies) if its_paid else (), strict=True):
            total = float(old or 0) + arms[arm][1]
            earned[arm] = int(total) if total.is_integer() and abs(total) < _LARGEST_EXACT else total
        lease.writes += hset(shown_key, arms, shown) + hset(earned_key, earned, earned.values())
