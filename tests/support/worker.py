from urllib.parse import quote

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually
from worker.sandbox.options import CLI
from worker.sandbox.process import HOST, Process, check, free_port


class Metrics:
    """One scrape."""

    def __init__(self, text):
        self.text = text
        self.samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def find(self, name, /, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def total(self, name, /, **labels):
        """The sum of the series that have these labels; None if there are none."""
        found = self.find(name, **labels)
        return sum(s.value for s in found) if found else None


class Worker(Process):
    """`bandit-worker serve` on a free port. It inherits `start`, `stop`, `kill`, `freeze`, `thaw`, `log`.

    `http` is a client with the strongest token set. The helpers assert success; use `http` for errors.
    """

    def __init__(self, env, *args):
        env = {"BANDIT_LISTEN": f"{HOST}:{free_port()}", **env}
        super().__init__("The worker", [*CLI, "serve", *args], env=env)
        self.url = f"http://{HOST}:{env['BANDIT_LISTEN'].rpartition(':')[2]}"
        token = env.get("BANDIT_ADMIN_TOKEN") or env.get("BANDIT_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=30, trust_env=False, verify=False
        )

    def wait_ready(self, probe="/readyz"):
        def ready():
            check([self])
            return self.http.get(probe).status_code

        eventually(ready, 200, ignoring=[httpx.TransportError])
        return self

    def call(self, method, path, body=None, **params):
        response = self.http.request(method, path, json=body, params=params or None)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response

    def declare(self, name, arms, **definition):
        return self.call("PUT", _path(name), {"arms": list(arms), **definition}).json()

    def select(self, experiment, **request):
        return self.call("POST", "/v1/select", {"experiment": experiment, **request}).json()

    def select_many(self, count, experiment, **request):
        return self.call("POST", "/v1/select", [{"experiment": experiment, **request}] * count).json()

    def experiment(self, name, **params):
        return self.call("GET", _path(name), **params).json()

    def counts(self, name, **params):
        """`{arm: (impressions, reward_sum)}`"""
        stats = self.experiment(name, **params)["stats"]
        return {arm: (of["impressions"], of["reward_sum"]) for arm, of in stats.items()}

    def metrics(self):
        return Metrics(self.call("GET", "/metrics").text)

    def close(self):
        self.http.close()
        super().close()


def _path(experiment):
    return f"/v1/experiments/{quote(experiment, safe='')}"
