import time

import pytest

from tests.support.model import Sent
from worker.errors import UserError
from worker.schema.definitions import Definition
from worker.store import history, removal, upkeep
from worker.store.history import DAY, FOREVER, HOUR, MINUTE

NOW = int(time.time()) // 60 * 60


def shown(ago, **fields):
    return Sent("impressions", NOW - ago, {"experiment": "home", "arm": "a"} | fields)


def widths(direct):
    """The impressions in buckets of each width."""
    found = {}
    with direct.shard.session() as session:
        for period, buckets in history.read(session, list(direct.catalog.names.pages)):
            found[period.width] = found.get(period.width, 0) + buckets["sums"][:, 0].sum()
    return found


@pytest.fixture
def later(direct, monkeypatch):
    """Lets that many seconds pass since NOW, and does the chores."""

    def jump(seconds):
        direct.do()
        monkeypatch.setattr(time, "time", lambda: NOW + seconds)
        direct.do(upkeep.age)

    return jump


def test_minutes_become_hours_and_hours_become_one_bucket(direct, later):
    direct.count(*(shown(60 * (n % 30), arm=str(n)) for n in range(1200)), shown(5 * DAY), shown(40 * DAY))
    later(0)
    assert widths(direct) == {MINUTE: 1200, HOUR: 1, FOREVER: 1}
    later(4 * HOUR)
    assert widths(direct) == {HOUR: 1201, FOREVER: 1}
    later(27 * DAY)
    assert widths(direct) == {HOUR: 1200, FOREVER: 2}
    assert direct.experiment("home").tally.totals[:, 0].sum() == 1202


def test_a_cut_takes_its_span_out_and_keeps_it_out(direct):
    direct.count(shown(900), shown(600, decision_id=1, segment="de"), shown(590, event_count=50), shown(60))
    cut = removal.plan_cut(direct.catalog, "home", NOW - 595, NOW - 570, NOW)
    assert cut == (NOW - 600, NOW - 540, {"a": (51, 0)})
    removal.apply_cut(direct.catalog, "home", cut)
    direct.count(Sent("rewards", NOW, {"experiment": "home", "decision_id": 1, "reward": 1}), shown(580))
    assert direct.cells("home") == {("home", "a", "", ""): (2, 0)}
    direct.do()
    assert direct.by_arm("home") == [{b"a": b"2"}, {b"a": b"0"}]


@pytest.mark.parametrize("age", [4 * HOUR, 40 * DAY])
def test_a_cuts_counts_stay_apart_however_old_they_get(direct, later, age):
    direct.count(*(shown(60 * minute) for minute in range(60)))
    removal.apply_cut(direct.catalog, "home", removal.Cut(NOW - 600, NOW - 300, {}))
    later(age)
    direct.store.define("home", Definition(["a"], half_life="1d"))  # has the sums worked out anew
    direct.do()
    assert direct.cells("home") == {("home", "a", "", ""): (55, 0)}
    assert sum(widths(direct).values()) == 60


def test_a_cut_of_older_times_is_by_the_hour_and_ends_at_30_days(direct):
    catalog, hour = direct.catalog, (NOW - 2 * DAY) // HOUR * HOUR
    direct.count(shown(NOW - hour - 5), shown(NOW - hour - 3000), shown(NOW - hour - HOUR))
    assert removal.plan_cut(catalog, "home", hour + 60, hour + 120, NOW) == (hour, hour + HOUR, {"a": (2, 0)})
    with pytest.raises(UserError, match="30 days"):
        removal.plan_cut(catalog, "home", NOW - 31 * DAY, NOW, NOW)


@pytest.mark.parametrize("is_set_late", [False, True])
def test_a_half_life_forgets_and_the_totals_do_not(direct, is_set_late):
    direct.store.define("home", Definition(["a", "b", "c"], half_life="1h" if is_set_late else "1d"))
    direct.count(
        *(shown(days * DAY, arm=arm, event_count=1000) for arm, days in zip("abc", (2, 0, 1), strict=True))
    )
    direct.store.define("home", Definition(["a", "b", "c"], half_life="1d"))
    direct.do()
    experiment = direct.experiment("home")
    faded = dict(zip(experiment.arms, experiment.estimator.evidence("").impressions, strict=True))
    assert faded == pytest.approx({"a": 250, "b": 1000, "c": 500}, rel=0.03)
    assert experiment.tally.totals[:, 0].tolist() == [1000, 1000, 1000]


def test_counts_older_than_the_hours_fade_as_if_30_days_old(direct):
    direct.store.define("home", Definition(["a"], half_life="30d"))
    direct.count(shown(90 * DAY, event_count=1000))
    assert direct.experiment("home").estimator.evidence("").impressions == pytest.approx([500], rel=0.01)
