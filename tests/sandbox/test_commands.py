"""`sandbox` and `demo`, run as a user runs them."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest

from tests.support import Site, eventually
from worker.sandbox.options import CLI, environment
from worker.sandbox.process import HOST, Process, free_port
from worker.sandbox.programs import find_java, find_program


def launch(*args, ready="", tmp, env=None, **options):
    """Whatever the command starts has `tmp` in its environment and keeps its files there."""
    tmp.mkdir(exist_ok=True)
    env = environment(options) | {"TMPDIR": str(tmp)} | (env or {})
    return Process(args[0], [*CLI, *args], ready, env)


def remains(tmp):
    listing = subprocess.run(
        ["ps", "axeww", "-o", "command"], capture_output=True, text=True, check=True
    ).stdout
    return [line[:80] for line in listing.splitlines() if f"TMPDIR={tmp}" in line] + list(tmp.iterdir())


def events(site, topic, experiment):
    records = sorted(site.read(topic), key=lambda record: record.timestamp)
    return [event for record in records if (event := json.loads(record.value))["experiment"] == experiment]


def test_sandbox_prints_working_settings_and_leaves_nothing_even_when_killed(tmp_path):
    with launch("sandbox", ready="# ready", tmp=tmp_path) as sandbox:
        lines = (
            r"# Apache Kafka [\d.]+, Redis .+\nexport BANDIT_KAFKA=(.+)\nexport BANDIT_REDIS=(.+)\n# ready"
        )
        with Site(*re.search(lines, sandbox.log).groups()) as site:
            worker = site.serve()
            site.send("impressions", {"experiment": "home", "arm": "blue"})
            eventually(lambda: worker.counts("home"), {"blue": (1, 0)})
        assert any("java" in str(thing) for thing in remains(tmp_path))
        sandbox.kill()
        eventually(lambda: remains(tmp_path), [])


def test_demo_learns_on_apache_kafka_and_leaves_nothing_after_ctrl_c(tmp_path):
    listen = f"{HOST}:{free_port()}"
    meant_for_production = {"kafka_security_protocol": "SSL", "redis_password": "secret"}
    with launch(
        "demo", "--seed", 1, ready="true rate", tmp=tmp_path, listen=listen, **meant_for_production
    ) as demo:
        assert re.search(r"Apache Kafka [\d.]+, Redis", demo.log)
        assert f"http://{listen}/metrics" in demo.log

        def impressions():
            stats = httpx.get(f"http://{listen}/v1/experiments/slots", trust_env=False).json()["stats"]
            return sum(arm["impressions"] for arm in stats.values())

        eventually(lambda: impressions() >= 5000, timeout=120)
        with Site(re.search("BANDIT_KAFKA=(.+)", demo.log)[1], None, namespace="bandit") as site:
            first = Counter(event["arm"] for event in events(site, "impressions", "slots")[:5000])
            assert first["middle"] > 0.8 * 5000
            assert any(event.get("group") == "holdout" for event in events(site, "impressions", "banners"))
        os.killpg(demo.child.pid, signal.SIGINT)
        assert demo.child.wait(30) == 0
        assert "Traceback" not in demo.log
        assert "\x1b" not in demo.log
        eventually(lambda: remains(tmp_path), [])


def test_demo_uses_the_in_memory_broker_when_maven_fails(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    (programs / "mvn").symlink_to(shutil.which("false"))
    path = [programs, find_java().parent, find_program("redis-server").parent, os.defpath]
    env = {"PATH": os.pathsep.join(map(str, path)), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    listen = f"{HOST}:{free_port()}"
    with launch("demo", "--duration", 2, tmp=tmp_path / "tmp", env=env, listen=listen) as demo:
        assert demo.child.wait(120) == 0, demo.log
        assert "Maven failed" in demo.log
        assert "in-memory broker, Redis" in demo.log
        assert re.search(r"middle .* [1-9][\d,]+ +0\.\d+ +[\d.]+ +0\.700", demo.log)


def test_demo_says_when_its_address_is_taken(site):
    with socket.create_server((HOST, 0)) as taken:
        listen = f"{HOST}:{taken.getsockname()[1]}"
        done = site.run("demo", listen=listen, check=False)
    assert done.returncode == 1
    assert f"Cannot listen on {listen}" in done.stderr


def test_traffic_alone_has_repeated_and_orphan_clicks_and_is_counted_exactly(make_site):
    site = make_site(token="reader", admin_token="admin")
    worker = site.serve()
    worker.declare("banners", ["brand", "discount"], policy="thompson")
    site.run("demo", "--worker", worker.url, "--duration", 3, "--rate", 2000, "--seed", 1)

    arms = {event["decision_id"]: event["arm"] for event in events(site, "impressions", "slots")}
    clicks = Counter(event["decision_id"] for event in events(site, "rewards", "slots"))
    assert max(clicks.values()) == 2
    assert clicks.keys() - arms.keys()
    shown, earned = Counter(arms.values()), Counter(arms.get(decision) for decision in clicks)
    eventually(lambda: worker.counts("slots"), {arm: (shown[arm], earned[arm]) for arm in shown})
    assert worker.experiment("banners")["arms"] == ["brand", "discount"]


def test_traffic_alone_needs_a_token_but_not_the_admin_token(make_site):
    site = make_site(token="reader", admin_token="admin")
    demo = ["demo", "--worker", site.serve().url, "--duration", 1]
    assert "slots runs undeclared" in site.run(*demo, admin_token=None).stdout
    refused = site.run(*demo, token=None, admin_token=None, check=False)
    assert refused.returncode == 1
    assert "401" in refused.stderr


@pytest.mark.parametrize("url", ["127.0.0.1:8080", "http://127.0.0.1:port", "http://"])
def test_a_bad_worker_url_is_named(site, url):
    assert "--worker must be a URL" in site.run("demo", "--worker", url, check=False).stderr


def test_the_example_ad_server_is_counted(site, worker):
    example = Path(__file__).parents[2] / "examples" / "ad_server.py"
    subprocess.run(
        [sys.executable, example], env=site.env(listen=worker.url.removeprefix("http://")), check=True
    )
    expected = (1000, len(site.read("rewards")))
    assert expected[1] > 0
    eventually(lambda: tuple(map(sum, zip(*worker.counts("home").values(), strict=True))), expected)
