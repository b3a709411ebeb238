"""From requests to answers."""

import os
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from worker.bandit.choice import work
from worker.schema import limits
from worker.schema.requests import HOLDOUT, Answer, Failure, RefusalError, Request
from worker.serving.chooser import SegmentChooser
from worker.serving.experiment import Experiment
from worker.serving.snapshot import Snapshot

Reply = Answer | list[Answer] | Failure
# A request that waits for its arm: its index, its candidates, its decision id and its segment.
_Row = tuple[int, Sequence[int], str, str | None]
_REMEMBERED = 50_000
# Work is counted in candidates scored, each about a tenth of a microsecond. A slice is a few milliseconds.
_WORK_A_SLICE, _WORK_AN_ANSWER, _WORK_A_CHOOSER = 30_000, 16, 1_000
# A chooser's view takes about 100 bytes for each arm of its experiment.
_ARMS_IN_VIEWS = 600_000


class Selector:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._settings = snapshot, snapshot.store.settings
        self._ids = chain.from_iterable(iter(lambda: os.urandom(16 * 256).hex(" ", 16).split(), None))
        self._choosers = snapshot.choosers
        # The choosers that may hold a view, with its arms. The one that chose longest ago is first.
        self._views: OrderedDict[SegmentChooser, int] = OrderedDict()
        self._arms_in_views = 0

    def answer_slice(self, requests: Sequence[Request | Failure]) -> list[Reply]:
        """Answers the first requests: at least one, and as many as a few milliseconds allow.

        Most are answered from choices drawn ahead. The others are chosen for together, by chooser.
        """
        replies: list[Any] = []
        waiting: dict[tuple[SegmentChooser, int, bool, int], list[_Row]] = defaultdict(list)
        allowance = _WORK_A_SLICE
        for request in requests:
            if allowance <= 0:
                break
            allowance -= _WORK_AN_ANSWER
            if isinstance(request, Failure):
                replies.append(request)
                continue
            try:
                chooser, segment = self._choosers.get(
                    (request.experiment, request.segment)
                ) or self._find_chooser(request)
                experiment, given, user = chooser.experiment, request.decision_id, request.user
                decision_id = next(self._ids) if given is None else limits.checked_name(given, "decision_id")
                if user is not None:
                    user = limits.optional_name(user, "user")
                is_held_out = (
                    bool(experiment.holdout) and _lot(experiment, user or decision_id) < experiment.holdout
                )
                if request.arms or request.k or is_held_out:
                    k = request.k
                    allowance -= len(request.arms or ()) + k * _WORK_AN_ANSWER  # a refusal costs too
                    candidates = self._candidates(experiment, request, decision_id)
                    width = len(candidates)
                    allowance -= work(experiment.rules, width, k) if k else width
                    # Rows are padded to the widest of their group, so only like widths go together.
                    if not (rows := waiting[chooser, k, is_held_out, (width >> 5).bit_length()]):
                        allowance -= _work_of(chooser)
                    rows.append((len(replies), candidates, decision_id, segment))
                    replies.append(None)
                    continue
                if not chooser.block:
                    self._candidates(experiment, request, decision_id)
                    self._make_room_for_view(chooser)
                    chooser.refill()
                    allowance -= (
                        _work_of(chooser) + len(chooser.block) * min(len(experiment.candidates), 256) // 4
                    )
                propensity = chooser.propensities.get(arm := chooser.block.pop())
                replies.append(Answer(experiment.name, decision_id, arm, segment, None, propensity))
            except RefusalError as error:
                replies.append(error.failure)
            except limits.LimitError as error:
                replies.append(RefusalError("limit_exceeded", str(error)).failure)
        for (chooser, k, is_held_out, _), rows in waiting.items():
            self._make_room_for_view(chooser)
            _choose(chooser, k, is_held_out, rows, replies)
        return replies

    def _make_room_for_view(self, chooser: SegmentChooser) -> None:
        """Thousands of arms in each of a thousand segments would otherwise take a gigabyte."""
        arms = len(chooser.experiment.arms)
        self._arms_in_views += arms - self._views.pop(chooser, 0)
        # One that has no view any more may be of a purged experiment, which this would keep in memory.
        while self._views and (self._arms_in_views > _ARMS_IN_VIEWS or not next(iter(self._views)).has_view):
            oldest, freed = self._views.popitem(last=False)
            oldest.drop_view()
            self._arms_in_views -= freed
        self._views[chooser] = arms

    def _find_chooser(self, request: Request) -> tuple[SegmentChooser, str | None]:
        name = limits.checked_name(request.experiment, "experiment")
        segment = limits.optional_name(request.segment, "segment")
        shard = self._snapshot.shard_of(name)
        if name not in shard.experiments:
            if not request.arms:
                raise _undeclared(name)
            shard.admit_experiment(name)
        if len(self._choosers) >= _REMEMBERED:
            self._choosers.clear()
        found = self._choosers[request.experiment, request.segment] = (
            shard.chooser(name, segment),
            segment or None,
        )
        return found

    def _candidates(self, experiment: Experiment, request: Request, decision_id: str) -> Sequence[int]:
        """Their places in the experiment's arms. Raises RefusalError if there are too few."""
        candidates: Sequence[int]
        if not request.arms:
            if not experiment.record.definition:
                raise _undeclared(experiment.name)
            candidates, offered = experiment.candidate_list, len(experiment.record.arms)
        else:
            try:
                places = set(map(experiment.arms.__getitem__, map(str, request.arms)))
            except KeyError:
                names = {limits.checked_name(arm, "arms") for arm in request.arms}
                places = self._snapshot.shard_of(experiment.name).admit_arms(experiment, names)
            candidates, offered = (
                [*(places - experiment.paused if experiment.paused else places)],
                len(places),
            )
        if request.k:
            if request.k > offered:
                raise RefusalError(
                    "bad_request", f"`k` is {request.k}, but there are only {offered} candidates"
                )
            limits.checked_name(f"{decision_id}-{request.k}", "decision_id-k")
        if len(candidates) < (request.k or 1):
            raise RefusalError(
                "no_candidates", f"{offered - len(candidates)} of the {offered} candidates are paused"
            )
        return candidates


def _work_of(chooser: SegmentChooser) -> int:
    """What it costs a chooser to begin choosing, if it has to make its view anew."""
    return _WORK_A_CHOOSER + len(chooser.experiment.arms)


def _undeclared(name: str) -> RefusalError:
    return RefusalError("not_found", f"the `experiment` {name!r} is not declared: declare it, or give `arms`")


def _lot(experiment: Experiment, who: str) -> float:
    """A number from 0 to 1 that is always the same for one user in one experiment."""
    return xxh3_64_intdigest(f"{experiment.name}\n{who}".encode()) / 2**64


def _choose(chooser: SegmentChooser, k: int, is_held_out: bool, rows: list[_Row], replies: list[Any]) -> None:
    width = max([len(row[1]) for row in rows])
    flat: list[int] = []
    padding = [-1] * width
    for row in rows:
        flat += row[1]
        flat += padding[len(row[1]) :]
    picks = chooser.choose_each(np.fromiter(flat, np.intp, len(flat)).reshape(-1, width), is_held_out, k or 1)
    name, group = chooser.experiment.name, HOLDOUT if is_held_out else None
    for number, (at, _, decision_id, segment) in enumerate(rows):
        if k:
            slots = enumerate(picks[number * k : (number + 1) * k], 1)
            replies[at] = [
                Answer(name, f"{decision_id}-{slot}", arm, segment, group, p) for slot, (arm, p) in slots
            ]
        else:
            arm, propensity = picks[number]
            replies[at] = Answer(name, decision_id, arm, segment, group, propensity)
