import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.direct import decode
from worker.errors import UserError
from worker.schema.batch import BAD, IMPRESSION, OTHER_TYPE, REASONS, REWARD, split_place
from worker.schema.events import read_mapping
from worker.settings import Settings

CLEAN = b'{"experiment":"home","arm":"7","reward":1}'


def read(*values, topic="rewards", settings=Settings()):  # noqa: B008
    """What each event says, or why it is refused."""
    batch = decode(settings, *((topic, 0, value) for value in values))
    return [
        batch.problems[row]
        if event["kind"] == BAD
        else (event["kind"], batch.cells[event["cell"]], event["joined"], event["reward"], event["count"])
        for row, event in enumerate(batch.events)
    ]


@pytest.mark.parametrize(
    "value",
    [
        CLEAN + b"\n",
        CLEAN + b"\r\n",
        b"\xef\xbb\xbf" + CLEAN,
        b"\xef\xbb\xbf [\r\n" + CLEAN + b"]\n",
        {"experiment": "home", "arm": 7, "reward": 1.0},
        {"experiment": "home", "arm": "7", "reward": True},
        {"experiment": "home", "arm": "7", "reward": "1"},
        {"experiment": "home", "arm": "7", "reward": 1, "decision_id": None, "segment": "", "group": None},
        {"experiment": "home", "arm": "7", "reward": 1, "event_count": "1", "user": {"any": ["thing"]}},
        {"experiment": "home", "arm": "7", "reward": 1, "event_count": 1.0, "type": ["theirs"], "group": 3},
    ],
)
def test_an_ordinary_form_is_read_as_the_clean_one(value):
    assert read(value) == read(CLEAN) == [(REWARD, ("home", "7", "", ""), False, 1, 1)]


def test_an_integer_id_equals_its_decimal_string():
    events = ({"experiment": "e", "decision_id": id, "reward": 1} for id in (2**70, str(2**70), 5))
    first, second, other = decode(Settings(), *(("rewards", 0, event) for event in events)).events["id"]
    assert first == second != other


@pytest.mark.parametrize(
    ("value", "reason", "words"),
    [
        (None, "empty", "no value"),
        (b" \n", "empty", "no value"),
        (b"\xff" * 100, "invalid_json", "malformed"),
        (b'{"experiment":"\xff","arm":"a","reward":1}', "invalid_json", "UTF-8"),
        (b"[" * 100_000, "invalid_json", "deep"),
        (CLEAN + b"\n" + CLEAN, "invalid_json", "trailing"),
        (b"[" + CLEAN + b",", "invalid_json", "Expecting"),
        (b"{" + b" " * (16 << 20), "too_large", "16777216"),
        (b"[" + b"1," * 100_000 + b"1]", "too_large", "100000"),
        (b"12", "invalid_field", "object"),
        ({"arm": "a", "reward": 1}, "missing_field", "`experiment`"),
        ({"experiment": "e", "reward": 1}, "missing_field", "`arm`"),
        ({"experiment": "e", "arm": "a"}, "missing_field", "`reward`"),
        ({"experiment": "e", "arm": "a", "reward": "high"}, "invalid_field", "reward"),
        ({"experiment": "e", "arm": True, "reward": 1}, "invalid_field", "arm"),
        ({"experiment": "e", "arm": "é" * 129, "reward": 1}, "invalid_field", "256 bytes"),
        ({"experiment": "e", "decision_id": "é" * 129, "reward": 1}, "invalid_field", "256 bytes"),
        ({"experiment": "e", "decision_id": "", "reward": 1}, "invalid_field", "decision_id"),
        (
            {"experiment": "e", "decision_id": "d", "reward": 1, "event_count": 2},
            "invalid_field",
            "event_count",
        ),
        ({"experiment": "e", "arm": "a", "reward": 1, "event_count": -1}, "invalid_field", "event_count"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_event_gets_its_reason_and_its_neighbours_are_read(value, reason, words):
    before, problem, after = read(CLEAN, value, CLEAN)
    assert [before] == [after] == read(CLEAN)
    assert problem.code == reason
    assert words in problem.message


def test_nan_spoils_only_its_own_element():
    events = [{"experiment": "é", "arm": "a", "reward": reward} for reward in (1, float("nan"), 0)]
    batch = decode(Settings(), ("rewards", 0, json.dumps(events, ensure_ascii=False, indent=1).encode()))
    assert batch.events["kind"].tolist() == [REWARD, BAD, REWARD]
    assert split_place(batch.events["place"][1]) == (0, 1)
    assert json.loads(batch.values[1]).keys() == events[1].keys()


def test_on_one_topic_the_type_tells_events_apart():
    one = Settings(impressions_topic="events", rewards_topic="events")
    event = {"experiment": "e", "arm": "a", "reward": 1}
    values = [event | {"type": word} for word in ("impression", " Reward")] + [
        {"type": "hover", "arm": []},
        event,
    ]
    *typed, untyped = read(*values, settings=one)
    assert [each[0] for each in typed] == [IMPRESSION, REWARD, OTHER_TYPE]
    assert "`type` is missing" in untyped.message


def test_a_mapping_reads_paths_constants_and_their_words(tmp_path):
    (path := tmp_path / "mapping.toml").write_text("""
        type = "meta.kind"
        [rewards]
        types = ["click", 2]
        experiment = { constant = "home" }
        arm = "ads.1.creative"
        segment = "geo.country"
        reward = { constant = 1 }
    """)
    click = {"meta": {"kind": "CLICK"}, "ads": [0, {"creative": 7}, 0], "geo": {"country": "de"}}
    values = (
        click,
        click | {"geo": None, "meta": {"kind": 2}},
        click | {"meta": {"kind": "x"}},
        click | {"ads": []},
    )
    first, second, other, bad = read(*values, settings=Settings(mapping=path))
    assert first == (REWARD, ("home", "7", "de", ""), False, 1, 1)
    assert second == (REWARD, ("home", "7", "", ""), False, 1, 1)
    assert other[0] == OTHER_TYPE
    assert "`ads.1.creative` is missing" in bad.message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[impressions]\narms = "x"', "arms"),
        ('[impressions]\narm = "ad"\nsegment = "ad.geo"', "ad.geo"),
        ('[rewards]\nreward = { constant = "high" }', "constant of `reward`"),
        ('[impressions]\ntypes = ["x"]\n[rewards]\ntypes = ["X"]', "both"),
    ],
)
def test_a_bad_mapping_names_its_fault(tmp_path, text, words):
    (path := tmp_path / "mapping.toml").write_text(text)
    with pytest.raises(UserError, match=words):
        read_mapping(path)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.just("1")
anything = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4
)
FIELDS = ("experiment", "decision_id", "arm", "segment", "group", "reward", "event_count", "type")
events = st.fixed_dictionaries({}, optional=dict.fromkeys(FIELDS, scalars | anything))
written = (events | st.lists(events | anything, max_size=3)).map(lambda value: json.dumps(value).encode())
damaged = st.builds(
    lambda text, at, byte: text[:at] + byte + text[at + 1 :],
    written,
    st.integers(0, 60),
    st.binary(max_size=1),
)


@given(st.lists(written | damaged | st.binary(), min_size=1, max_size=4), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=400)
def test_no_record_crashes_the_decoder_or_changes_another(values, on_one_topic):
    chosen = Settings(impressions_topic="one", rewards_topic="one") if on_one_topic else Settings()
    together = read(*values, settings=chosen)
    assert repr(together) == repr([each for value in values for each in read(value, settings=chosen)])
    assert all(each.code in REASONS for each in together if not isinstance(each, tuple))
