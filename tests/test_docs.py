"""The docs against the product."""

import contextlib
import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from worker.cli.main import COMMANDS
from worker.cli.options import SPECS, flag
from worker.sandbox.process import free_port
from worker.schema.batch import REASONS
from worker.schema.requests import STATUSES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_every_setting_is_listed_with_its_default():
    listed = dict(re.findall(r"^\| `(--[a-z-]+)` \|([^|]*)\|", page("settings"), re.MULTILINE))
    wanted = {flag(name): f"`{spec.default}`" if spec.default else "" for name, spec in SPECS.items()}
    assert {name: default.strip() for name, default in listed.items()} == wanted


def test_every_command_reason_error_and_key_is_named():
    sources = "".join(file.read_text() for file in (ROOT / "worker" / "store").glob("*.py"))
    keys = set(re.findall(r'(?:keys\[|Mirror\()"([\w-]+)"', sources))
    assert len(keys) > 10
    for name, words in (
        ("commands", COMMANDS),
        ("events", REASONS),
        ("api", STATUSES),
        ("architecture", keys),
    ):
        assert [word for word in words if not re.search(f"(`|## |and ){word}\\b", page(name))] == []


def test_links_lead_somewhere():
    for source in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", source.read_text()):
            target = source.parent / path if path else source
            assert target.exists(), f"{source.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{source.name} links to {path}#{anchor}"


def test_the_campaign_runs_as_written(site, tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "campaign", tmp_path / "campaign")
    script = "\n".join(re.findall(r"```sh\n(.*?)```", page("campaign"), re.DOTALL))
    env = site.env(listen=f"127.0.0.1:{free_port()}")
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    with (tmp_path / "out").open("w+") as out:
        shell = subprocess.Popen(
            ["bash", "-ec", f"{script}\nwait"],
            cwd=folder,
            env=env,
            stdout=out,
            stderr=out,
            start_new_session=True,
        )
        try:
            shell.wait(220)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "out").read_text()
    assert shell.returncode == 0, printed
    assert re.search(r"socks +2,000 +2,000", printed)

    log = list(csv.DictReader((folder / "log.csv").open()))
    assert "hats" not in {row["arm"] for row in log[8000:]}
    for segment, favourite in (("de", "boots"), ("fr", "scarves")):
        rows = [row for row in log if row["segment"] == segment]
        stats = json.loads(site.run("stats", "spring", "--json", "--segment", segment).stdout)["stats"]
        assert {arm: of["impressions"] for arm, of in stats.items()} == Counter(row["arm"] for row in rows)
        top = Counter(row["arm"] for row in rows if row["slot"] == "1")
        assert 0.5 < top[favourite] / top.total() < 0.8
        assert top["socks"] / top.total() > 0.02
    report = json.loads(site.run("stats", "spring", "--json").stdout)
    assert report["lift"]["lower"] > 0
    assert len(list(csv.DictReader((folder / "spring.csv").open()))) == 5
