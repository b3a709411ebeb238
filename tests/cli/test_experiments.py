"""`apply`, `stats`, `pause`, `resume` and `cut`."""

import csv
import json
import time
from datetime import UTC, datetime

import pytest

from tests.support.direct import Direct

TOML = '[experiments.home]\narms = ["blue", "=1+1", "é[bold]"]\n\n[experiments.shop]\narms = [1, 2]\n'


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "experiments.toml").write_bytes(b"\xef\xbb\xbf" + TOML.replace("\n", "\r\n").encode())
    return path


def stats(site, *args):
    return json.loads(site.run("stats", "--json", *args).stdout)


def test_apply_shows_what_would_change_and_keeps_pauses(site, file):
    assert "home: would be created" in site.run("apply", file, "--dry-run").stdout
    assert "no store" in site.run("stats", check=False).stderr
    site.run("apply", file)
    site.run("pause", "home", "blue")
    file.write_text(TOML.replace('"=1+1"', '"red"').replace("\n\n", '\npolicy = "auto"\n'))
    lines = site.run("apply", file, "--dry-run").stdout.splitlines()
    changes = ["  + arm red", "  - arm =1+1", '  policy: "ucb1" -> "auto"']
    assert lines == ["home: would be updated", *changes, "shop: unchanged"]
    assert stats(site, "home")["policy"] == "ucb1"
    site.run("apply", file)
    assert [(each["policy"], each["paused"]) for each in stats(site)] == [("auto", ["blue"]), ("ucb1", [])]
    site.run("resume", "home", "blue")
    assert stats(site, "home")["paused"] == []
    assert "no arm 'bleu'" in site.run("resume", "home", "bleu", check=False).stderr


def test_a_misspelt_key_names_itself_and_nothing_is_applied(site, file):
    Direct(site.settings)
    file.write_text(TOML + "hold_out = 0.1")
    refused = site.run("apply", file, check=False)
    assert refused.returncode == 1
    assert "'shop'" in refused.stderr
    assert "hold_out" in refused.stderr
    assert stats(site) == []


def test_stats_keeps_names_as_text_in_a_table_and_a_spreadsheet(site, file):
    site.run("apply", file)
    Direct(site.settings).count(
        ("impressions", time.time(), {"experiment": "home", "arm": "\x1b[2J", "event_count": 1200})
    )
    table = site.run("stats", "home").stdout
    assert all(text in table for text in ("é[bold]", "\\x1b[2J", "1,200", "Regret"))
    sheet = site.run("stats", "home", "--csv").stdout
    assert sheet[0] == "\ufeff"
    rows = [(row["arm"], row["impressions"]) for row in csv.DictReader(sheet[1:].splitlines())]
    assert rows == [("blue", "0"), ("'=1+1", "0"), ("é[bold]", "0"), ("\x1b[2J", "1200")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("stats", "home", "--segment", "xx"), "segment 'xx'"),
        (("pause", "hom", "blue"), "no experiment 'hom'"),
        (("resume", "home", "blu"), "no arm 'blu'"),
    ],
)
def test_a_mistyped_name_is_named(site, command, message):
    Direct(site.settings).count(("impressions", 0, {"experiment": "home", "arm": "blue", "segment": "de"}))
    assert message in site.run(*command, check=False).stderr


def test_cut_shows_first_what_it_would_remove(site):
    now, event = time.time() // 60 * 60, {"experiment": "home", "arm": "blue"}
    Direct(site.settings).count(
        ("impressions", now - 600, event | {"event_count": 5000}), ("impressions", now, event)
    )
    start, end = (datetime.fromtimestamp(now - ago, UTC).isoformat() for ago in (900, 300))
    assert "5,000" in site.run("cut", "home", "--from", start, "--to", end).stdout
    assert stats(site, "home")["impressions"] == 5001
    site.run("cut", "home", "--from", start, "--to", end, "--yes")
    assert stats(site, "home")["impressions"] == 1
    assert "time zone" in site.run("cut", "home", "--from", start[:16], "--to", end, check=False).stderr
