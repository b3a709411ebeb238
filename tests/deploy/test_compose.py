import functools
import json
import re
from collections import defaultdict
from pathlib import Path

import msgspec
import pytest
import redis

from tests.support import eventually
from tests.support.deploy import DEPLOY, promtool, run
from worker.sandbox.options import environment
from worker.sandbox.process import HOST, free_port
from worker.sandbox.programs import find_program
from worker.sandbox.servers import Kafka, Redis
from worker.sandbox.traffic import CAMPAIGNS
from worker.schema.definitions import Definition, read_definitions


@functools.cache
def services(*flags):
    command = [find_program("docker-compose"), "--file", DEPLOY / "compose.yaml", *flags]
    return json.loads(run(*command, "config", "--format", "json", env=environment({})))["services"]


def test_the_demo_profile_adds_only_the_traffic():
    assert services().keys() == {"kafka", "redis", "worker", "prometheus", "grafana"}
    assert services("--profile", "demo").keys() - services().keys() == {"traffic"}


def test_ports_are_on_loopback_no_password_is_built_in_and_mounted_files_exist():
    for service in services("--profile", "demo").values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        for name, value in service.get("environment", {}).items():
            assert not (value and name.endswith(("PASSWORD", "TOKEN")))
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or Path(volume["source"]).exists()


def test_prometheus_accepts_its_configuration():
    assert "rules found" in promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_redis_is_persistent_and_never_evicts():
    with Redis(*services()["redis"]["command"][1:], config="appendonly no") as server:
        info = redis.Redis.from_url(server.url).info()
    assert (info["aof_enabled"], info["maxmemory_policy"]) == (1, "noeviction")


def test_the_experiments_are_the_demos():
    assert read_definitions(DEPLOY / "experiments.toml") == {
        each.name: msgspec.convert({"arms": list(each.rates), **each.definition}, Definition)
        for each in CAMPAIGNS
    }


def test_the_worker_and_the_traffic_run_as_they_are_given(image):
    service, traffic = services()["worker"], services("--profile", "demo")["traffic"]
    for volume in service["volumes"]:
        image.mount(volume["target"], Path(volume["source"]).read_text())
    worker = image.serve(service["command"], service["environment"]).wait_ready()
    command = image.command(traffic["command"], worker=worker.url.removeprefix("http://"))
    run(*command, "--duration", "1", env=image.environment(traffic["environment"]))

    eventually(lambda: worker.experiment("slots")["reward_sum"] > 0)
    assert worker.experiment("banners")["holdout"] == 0.1
    assert worker.http.delete("/v1/experiments/slots").status_code == 403


@pytest.mark.slow
def test_kafka_starts_with_its_environment_and_serves_a_worker(make_site):
    ports, properties = defaultdict(free_port), {}
    for name, value in services()["kafka"]["environment"].items():
        local = re.sub(r"[\w.]*:(\d+)", lambda found: f"{HOST}:{ports[found[1]]}", value)
        properties[name.removeprefix("KAFKA_").lower().replace("_", ".")] = local
    del properties["log.dirs"]
    inside = ports[services()["worker"]["environment"]["BANDIT_KAFKA"].removeprefix("kafka:")]
    outside = ports[services()["kafka"]["ports"][0]["published"]]
    with Kafka(properties), make_site(kafka=f"{HOST}:{outside}") as site:
        worker = site.serve(kafka=f"{HOST}:{inside}")
        site.send("impressions", {"experiment": "home", "arm": "blue"})
        eventually(lambda: worker.counts("home"), {"blue": (1, 0)})
