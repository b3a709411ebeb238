"""What `cut` and `forget` would take away, and taking it."""

import math
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from msgspec.structs import replace

from worker.errors import UserError
from worker.schema.batch import Cutoffs
from worker.schema.definitions import Forgotten, Record
from worker.store import history, journal, publish, recount
from worker.store.catalog import Catalog
from worker.store.history import DAY, HOUR, MINUTE, Ages
from worker.store.publish import ByArm

_BLOCKS_AT_ONCE = 8
_NAMES_A_FACT = 500  # so that a fact fits in a Kafka record


class Cut(NamedTuple):
    start: int
    end: int
    removed: ByArm  # impressions and reward sum


def plan_cut(catalog: Catalog, experiment: str, start: float, end: float, now: float) -> Cut:
    """The span widened to whole buckets, and what it holds."""
    window = catalog.in_force.attribution_window
    if not start < end <= now + DAY:
        raise UserError("--from must be before --to, and --to at most a day ahead")
    if start < (now - 30 * DAY) // HOUR * HOUR:
        raise UserError("--from is more than 30 days ago, and only totals are kept of that time")
    with catalog.leased(even_if_full=True) as lease:
        recount.fold_all(catalog, lease)
    blocks, hours, found = list(catalog.names.live.get(experiment, ())), set[int](), []
    with catalog.shard.session() as session:
        for at in range(0, len(blocks), _BLOCKS_AT_ONCE):
            for period, buckets in history.read(session, blocks[at : at + _BLOCKS_AT_ONCE]):
                near = buckets.compress((start - HOUR < buckets["second"]) & (buckets["second"] < end + HOUR))
                found.append(near.compress(~catalog.cut_edges.locate(near)[1]))
                hours.update((near["second"] // HOUR).tolist() if period.width > MINUTE else ())

    def width(moment: float) -> int:
        # Ten minutes of margin: a worker must not put these minutes into an hour before it hears of the cut.
        is_recent = moment >= Ages.at(now + 600, window).minutes_from
        return MINUTE if is_recent and moment // HOUR not in hours else HOUR

    start, end = math.floor(start / width(start)) * width(start), math.ceil(end / width(end)) * width(end)
    rows = journal.concatenate(found, journal.DELTA)
    rows = rows.compress((start <= rows["second"]) & (rows["second"] < end))
    return Cut(start, end, publish.by_arm(catalog.names, rows).get(experiment, {}))


def apply_cut(catalog: Catalog, experiment: str, cut: Cut) -> None:
    """From the first step on, nothing more counts in the span. If this stops short, a worker finishes it."""
    span = (cut.start, cut.end)
    catalog.edit(experiment, lambda old: replace(old, cuts=tuple(sorted({*old.cuts, span}))))
    _finish(catalog, experiment)


class Forgetting(NamedTuple):
    kind: Literal["arm", "segment"]
    glob: str
    names: list[str]
    kept: list[str]  # the declared arms that match


def plan_forget(catalog: Catalog, experiment: str, kind: Literal["arm", "segment"], glob: str) -> Forgetting:
    index, declared = catalog.names.index(experiment), catalog[experiment].arms if kind == "arm" else {}
    known = index.arms if kind == "arm" else index.segments
    names = sorted(name for name in known if name and name not in declared and fnmatchcase(name, glob))
    return Forgetting(kind, glob, names, [arm for arm in declared if fnmatchcase(arm, glob)])


def apply_forget(catalog: Catalog, experiment: str, plan: Forgetting) -> None:
    def change(old: Record, revision: int, cutoffs: Cutoffs) -> Record:
        said = [Forgotten(plan.kind, (), plan.glob, cutoffs, tuple(plan.kept))]
        starts = range(0, len(plan.names), _NAMES_A_FACT)
        said += [Forgotten(plan.kind, tuple(plan.names[at : at + _NAMES_A_FACT])) for at in starts]
        return replace(
            old, forgotten=old.forgotten | {f"{revision}.{at}": each for at, each in enumerate(said)}
        )

    catalog.remove(experiment, change)
    _finish(catalog, experiment)


def _finish(catalog: Catalog, experiment: str) -> None:
    while recount.step(catalog, experiment):
        pass
