import time

import numpy as np
import pytest

from tests.support.model import Sent
from worker.errors import UserError
from worker.schema.definitions import Definition
from worker.store import buckets
from worker.store.buckets import DAY, HOUR

NOW = int(time.time()) // 60 * 60


def shown(ago, **fields):
    return Sent("impressions", NOW - ago, {"experiment": "home", "arm": "a"} | fields)


def widths(direct):
    found = direct.experiment("home").tally.buckets
    return {width: found.impressions[found.width == width].sum() for width in np.unique(found.width)}


def tidy(direct, now):
    for _ in buckets.tidy(direct.store.catalogs[0], "home", now):
        pass


def test_minutes_become_hours_and_hours_become_totals(direct):
    direct.store.define("home", Definition(["a"], half_life="1d"))
    direct.count(*(shown(60 * (n % 30), arm=str(n)) for n in range(1200)), shown(5 * DAY), shown(40 * DAY))
    assert widths(direct) == {60: 1200, 3600: 1}
    tidy(direct, NOW + 4 * HOUR)
    assert widths(direct) == {3600: 1201}
    tidy(direct, NOW + 26 * DAY)
    assert widths(direct) == {3600: 1200}
    assert direct.experiment("home").tally.totals[:, 0].sum() == 1202


def test_a_cut_takes_its_span_out_and_keeps_it_out(direct):
    catalog = direct.store.catalogs[0]
    direct.count(shown(900), shown(600, decision_id=1, segment="de"), shown(590, event_count=50), shown(60))
    cut = buckets.plan_cut(catalog, "home", NOW - 595, NOW - 570, NOW)
    assert cut == (NOW - 600, NOW - 540, {"a": (51, 0)})
    buckets.apply_cut(catalog, "home", cut, NOW)
    direct.count(Sent("rewards", NOW, {"experiment": "home", "decision_id": 1, "reward": 1}), shown(580))
    assert direct.cells("home") == {("home", "a", "", ""): (2, 0)}
    assert direct.store.client.hgetall(direct.shard.keys["impressions:home"]) == {b"a": b"2"}


def test_a_cut_of_older_times_is_by_the_hour_and_ends_at_30_days(direct):
    catalog, hour = direct.store.catalogs[0], (NOW - 2 * DAY) // HOUR * HOUR
    direct.count(shown(NOW - hour - 5), shown(NOW - hour - 3000), shown(NOW - hour - HOUR))
    assert buckets.plan_cut(catalog, "home", hour + 60, hour + 120, NOW) == (hour, hour + HOUR, {"a": (2, 0)})
    with pytest.raises(UserError, match="30 days"):
        buckets.plan_cut(catalog, "home", NOW - 31 * DAY, NOW, NOW)


def test_a_half_life_forgets_and_the_totals_do_not(direct):
    direct.store.define("home", Definition(["a", "b"], half_life="1d"))
    direct.count(shown(2 * DAY, event_count=1000), shown(0, arm="b", event_count=1000))
    experiment = direct.experiment("home")
    assert experiment.evidence("").impressions == pytest.approx([250, 1000], rel=0.03)
    assert experiment.tally.totals[:, 0].tolist() == [1000, 1000]
