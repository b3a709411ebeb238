import json
import subprocess
from importlib.metadata import version

import kubernetes_validate
import pytest
import yaml

from tests.support import eventually
from tests.support.deploy import DEPLOY, promtool, run
from worker import supervisor
from worker.sandbox.programs import find_program

CHART = DEPLOY / "helm"
EVERYTHING = {
    "settings": {"max-cells": 1_000_000, "attribution-window": "30m", "no-auth": False},
    "secrets": {"redis": {"name": "redis", "key": "url"}},
    "experiments": {
        'home "é" 1.0': {"arms": ["blue", "7"], "policy": {"name": "ucb1", "c": 1}, "reward_range": [0, 5]}
    },
    "mapping": {"rewards": {"arm": "ad.creative", "reward": {"constant": 2}}},
    "select": {"autoscaling": {"enabled": True}, "podAnnotations": {"team": "ads"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True, "runbookUrl": "https://wiki.example/runbook"},
    "dashboards": {"enabled": True},
}
OPEN = {"secrets": {"token": None, "admin-token": None}, "settings": {"no-auth": True}}


def helm(*args):
    return [find_program("helm", "kubernetes-helm"), *args, CHART, "--values", "-"]


def render(values):
    text = run(*helm("template", "ads", "--namespace", "shop"), input=json.dumps(values))
    found = filter(None, yaml.safe_load_all(text))
    return {
        (each["kind"], each["metadata"]["name"].removeprefix("ads-bandit-worker")): each for each in found
    }


def matches(selector, resource):
    return selector.items() <= resource["metadata"]["labels"].items()


@pytest.mark.parametrize("values", [{}, EVERYTHING, OPEN], ids=["defaults", "everything", "open"])
def test_the_chart_lints_and_its_resources_fit_the_schemas_of_kubernetes(values):
    run(*helm("lint", "--strict"), input=json.dumps(values))
    resources = render(values)
    assert len(resources) == (11 if values is EVERYTHING else 6)
    for resource in resources.values():
        if not resource["apiVersion"].startswith("monitoring.coreos.com"):
            kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"settings": {"kafak": "x"}}, "kafak"),
        ({"settings": {"token": "in the clear"}}, "token"),
        ({"experiments": {"home": {"arms": ["a"], "polcy": "auto"}}}, "polcy"),
        ({"experiments": {"home": {"arms": [7]}}}, "arms"),
        ({"secrets": OPEN["secrets"]}, "no-auth"),
        ({"secrets": {"token": None}, "serviceMonitor": {"enabled": True}}, "secrets.token"),
    ],
)
def test_wrong_values_are_refused_by_name(values, named):
    done = subprocess.run(helm("template"), input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode
    assert named in done.stderr


def test_requests_reach_only_select_and_scrapes_reach_both():
    resources = render(EVERYTHING)
    pods = {role: resources["Deployment", role]["spec"]["template"] for role in ("-ingest", "-select")}

    def chosen(selector):
        return [role for role, pod in pods.items() if matches(selector, pod)]

    assert chosen(resources["Service", ""]["spec"]["selector"]) == ["-select"]
    assert chosen(resources["Service", "-metrics"]["spec"]["selector"]) == list(pods)
    assert matches(
        resources["ServiceMonitor", ""]["spec"]["selector"]["matchLabels"], resources["Service", "-metrics"]
    )
    for role in pods:
        assert chosen(resources["PodDisruptionBudget", role]["spec"]["selector"]["matchLabels"]) == [role]
    assert "replicas" not in resources["Deployment", "-select"]["spec"]  # they are the autoscaler's


def test_the_rules_watch_their_own_release_and_the_dashboards_arrive_whole(tmp_path):
    resources = render(EVERYTHING)
    (endpoint,) = resources["ServiceMonitor", ""]["spec"]["endpoints"]
    rules = resources["PrometheusRule", ""]["spec"]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    promtool("check", "rules", tmp_path / "rules.yml")
    for rule in rules["groups"][0]["rules"]:
        assert f'job="{endpoint["relabelings"][0]["replacement"]}"' in rule["expr"]
        assert "record" in rule or rule["annotations"]["runbook_url"].startswith("https://wiki.example/")
    assert resources["ConfigMap", "-dashboards"]["data"] == {
        f"bandit-{path.name}": path.read_text() for path in (DEPLOY / "grafana/dashboards").iterdir()
    }


def test_both_deployments_start_workers_that_work_together(image, site):
    resources, workers = render(EVERYTHING), []
    secrets = {"token": "reader", "admin-token": "admin", "url": site.options["redis"]}
    for role in ("-ingest", "-select"):
        pod = resources["Deployment", role]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        files = dict(resources["ConfigMap", ""]["data"])
        for source in pod["volumes"][0]["projected"]["sources"][1:]:
            files |= {item["path"]: secrets[item["key"]] for item in source["secret"]["items"]}
        for name, text in files.items():
            image.mount(f"{container['volumeMounts'][0]['mountPath']}/{name}", text)
        workers.append(
            image.serve(container["args"], {each["name"]: each["value"] for each in container["env"]})
        )
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            workers[-1].wait_ready(path := container[probe]["httpGet"]["path"])
            # In an IPv6-only cluster the kubelet calls the pod's IPv6 address.
            assert workers[-1].http.get(f"http://[::1]:{workers[-1].http.base_url.port}{path}").is_success
        assert container["image"] == f"bandit-worker:{version('bandit-worker')}"
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + supervisor._DRAIN_SECONDS

    (ingest, select), (name,) = workers, EVERYTHING["experiments"]
    assert select.http.get("/metrics").status_code == 401
    for worker in workers:
        worker.http.headers["Authorization"] = "Bearer reader"
    assert select.select(name)["arm"] in ("blue", "7")
    assert ingest.http.post("/v1/select", json={"experiment": name}).status_code == 404
    site.send("impressions", {"experiment": name, "arm": "7"})
    site.send("rewards", {"experiment": name, "ad": {"creative": 7}})
    eventually(lambda: select.counts(name), {"blue": (0, 0), "7": (1, 2)})
    assert ingest.metrics().total("bandit_reward_sum") == 2


def test_a_file_from_a_secret_is_mounted_where_its_flag_points():
    resources = render({"files": {"kafka-ssl-ca": {"name": "kafka", "key": "ca.crt"}}})
    pod = resources["Deployment", "-ingest"]["spec"]["template"]["spec"]
    assert {"name": "BANDIT_KAFKA_SSL_CA", "value": "/etc/bandit/kafka-ssl-ca"} in pod["containers"][0]["env"]
    secret = {"name": "kafka", "items": [{"key": "ca.crt", "path": "kafka-ssl-ca"}]}
    assert {"secret": secret} in pod["volumes"][0]["projected"]["sources"]
