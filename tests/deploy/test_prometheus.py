"""A real Prometheus scrapes two replicas under the demo's traffic, and answers every query that we ship."""

import json
import math
import re
import time
from collections import Counter

import httpx
import pytest
import yaml

from deploy.generate.alerts import ALERTS, RECORDS
from tests.support import eventually
from tests.support.deploy import DEPLOY, promtool
from worker.sandbox.client import Client
from worker.sandbox.process import HOST, Process, free_port
from worker.sandbox.programs import find_program
from worker.sandbox.servers import Redis
from worker.sandbox.traffic import CAMPAIGNS, AdServer
from worker.telemetry.catalogue import CATALOGUE

BOARDS = [json.loads(path.read_text()) for path in (DEPLOY / "grafana/dashboards").iterdir()]
PANELS = {panel["title"]: panel for board in BOARDS for panel in board["panels"]}
VARIABLES = {"job": "bandit-worker", "experiment": "banners", "arm": "brand", "__rate_interval": "1m"}


def interpolate(query, variables):
    """As Grafana fills in a variable with one value: escaped in its own way, unless the format is `raw`."""
    escapes = str.maketrans({"\\": "\\\\", "'": "\\\\'"})

    def value(found):
        return variables[found["raw"]] if found["raw"] else variables[found["name"]].translate(escapes)

    return re.sub(r"\$\{(?P<raw>\w+):raw\}|\$(?P<name>\w+)", value, query)


class Prometheus(Process):
    """With Compose's configuration, but quicker, and for these workers."""

    def __init__(self, workers, token):
        super().__init__("Prometheus", ready="Server is ready")
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        targets = [worker.url.removeprefix("http://") for worker in workers]
        config["scrape_configs"][0] |= {"static_configs": [{"targets": targets}], "bearer_token": token}
        (self.folder / "config.yml").write_text(json.dumps(config))
        self.address = f"{HOST}:{free_port()}"
        self.command = [
            find_program("prometheus"),
            f"--config.file={self.folder}/config.yml",
            f"--storage.tsdb.path={self.folder}/data",
            f"--web.listen-address={self.address}",
        ]
        self.http = httpx.Client(
            base_url=f"http://{self.address}/api/v1/", trust_env=False, verify=False, timeout=30
        )

    def get(self, path, **params):
        answer = self.http.get(path, params=params).json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    def ask(self, query, over_time=False, **variables):
        """The latest number of each series, by its labels other than `job`."""
        query, now = interpolate(query, VARIABLES | variables), time.time()
        span = {"start": now - 10, "end": now, "step": 1} if over_time else {}
        found = {}
        for each in self.get("query_range" if over_time else "query", query=query, **span)["result"]:
            key = " ".join(value for name, value in sorted(each["metric"].items()) if name != "job")
            found[key] = float((each["values"][-1] if over_time else each["value"])[1])
        return {key: value for key, value in found.items() if math.isfinite(value)}

    def panel(self, title, legend=None, **variables):
        (target,) = (each for each in PANELS[title]["targets"] if legend in (None, each["legendFormat"]))
        return self.ask(target["expr"], target["range"], **variables)

    def silent(self):
        """The panels and rules with a query that has no answer. Alerts are asked without their thresholds."""
        targets = [(title, each) for title, panel in PANELS.items() for each in panel["targets"]]
        queries = [(title, target["expr"], target["range"]) for title, target in targets]
        queries += [(alert.name, query, False) for alert in ALERTS for query in alert.conditions]
        queries += [(name, name, False) for name in RECORDS]
        return [name for name, query, over_time in queries if not self.ask(query, over_time)]

    def options(self, variable):
        query = interpolate(variable["query"], VARIABLES)
        if found := re.fullmatch(r"label_values\((.+), (\w+)\)", query):
            return self.get(f"label/{found[2]}/values", **{"match[]": found[1]})
        return sorted(self.ask(query.removeprefix("query_result")))


@pytest.fixture
def site(make_site):
    with Redis("--maxmemory", "200mb") as redis:
        yield make_site(redis=redis.url, token="reader", admin_token="admin")


def test_every_query_has_data_and_the_totals_are_what_was_sent(site):
    first, second = site.serve(), site.serve()
    prometheus = site.enter_context(Prometheus([first, second], "reader"))
    site.enter_context(prometheus.http)
    events = {"impressions": [], "rewards": []}

    def publish(topic, event):
        events[topic].append(json.loads(event))
        site.producer.send(site.topic(topic), event)

    servers = [
        AdServer(Client(worker.url, "admin"), publish, seed) for seed, worker in enumerate(site.workers)
    ]
    assert all(map(servers[0].declare, CAMPAIGNS))
    site.send("impressions", b"rubbish")

    def play():
        for server in servers:
            for campaign in CAMPAIGNS:
                server.show(campaign, 200, 0)
            server.deliver_clicks(math.inf)

    eventually(lambda: play() or prometheus.panel("Verdict", experiment="slots"), {"middle": 1})
    eventually(lambda: play() or prometheus.silent(), [])

    sent = servers[0].sent + servers[1].sent
    shown = {
        each["decision_id"]: each["arm"] for each in events["impressions"] if each["experiment"] == "banners"
    }
    clicked = {each["decision_id"] for each in events["rewards"]} & shown.keys()

    def check_totals(replicas):
        assert prometheus.panel("Replicas") == {"": replicas}
        assert prometheus.panel("Events read") == {"": sent.total() + 1}
        assert prometheus.panel("Impressions") == {"": len(shown)}
        assert prometheus.panel("Impressions", experiment="slots") == {"": sent["impressions"] - len(shown)}
        for column in ("Impressions", "Selections"):
            assert prometheus.panel("Arms", column) == Counter(shown.values())
        assert Counter(prometheus.panel("Arms", "Reward")) == Counter(map(shown.get, clicked))
        assert prometheus.panel("Unmatched rewards", "waiting") == {"": sent["orphan clicks"]}
        assert prometheus.panel("Regret") == {
            "": pytest.approx(first.experiment("banners")["regret"]["estimate"])
        }
        assert set(prometheus.panel("Lag").values()) == {0}
        return True

    eventually(lambda: check_totals(2))
    assert sum(prometheus.panel("Traffic share").values()) == pytest.approx(1)
    variables = {each["name"]: each for board in BOARDS for each in board["templating"]["list"]}
    assert {
        name: prometheus.options(each) for name, each in variables.items() if each["type"] == "query"
    } == {
        "job": ["bandit-worker"],
        "experiment": ["banners", "slots"],
        "arm": sorted(CAMPAIGNS[1].rates),
    }
    (group,) = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert not prometheus.ask('ALERTS{alertstate="firing"}')

    scrape = first.metrics()
    promtool("check", "metrics", input=scrape.text)
    assert scrape.total("bandit_rewards_read_total") == len(events["rewards"])
    families = set(re.findall(r"^# TYPE (\w+)", scrape.text, re.MULTILINE))
    assert families == {metric.name for metric in CATALOGUE}

    for odd in ("men's", 'a "b" \\ (c)'):
        first.declare(odd, [odd])
        site.send("impressions", {"experiment": odd, "arm": odd})
        sent["odd names"] += 1
        eventually(lambda odd=odd: prometheus.panel("Impressions", experiment=odd), {"": 1})
        assert prometheus.panel("$arm", "mean", experiment=odd, arm=odd) == {"": 0}

    second.stop()
    eventually(lambda: check_totals(1))
    second.start()
    eventually(lambda: check_totals(2))
