"""Selections on their way from a serving process to the store."""

import asyncio

from worker.schema.definitions import Definition
from worker.schema.requests import Request
from worker.serving.selector import Selector
from worker.serving.snapshot import Snapshot
from worker.store.store import Store


def test_selections_from_before_a_purge_do_not_bring_the_experiment_back_but_later_ones_count(direct):
    async def run():
        snapshot = Snapshot(Store(direct.store.settings))
        selector = Selector(snapshot)
        await snapshot.load()
        selector.answer_slice([Request(experiment="home")] * 5)
        direct.store.purge("home")
        for _ in range(2):
            await snapshot.load()
        assert not snapshot.find("home")
        selector.answer_slice([Request(experiment="home", arms=["c"])] * 3)
        await snapshot.load()
        assert snapshot.find("home").tally.selections[:, 0].tolist() == [3]

    direct.store.define("home", Definition(["a", "b"]))
    asyncio.run(run())
