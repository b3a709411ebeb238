import httpx
import pytest

from worker.sandbox.process import free_port

SELECT = ("POST", "/v1/select", {"experiment": "home", "arms": ["a"]})
CHANGE = ("PUT", "/v1/experiments/home", {"arms": ["a"]})
READS = [("GET", path, None) for path in ("/metrics", "/v1/experiments", "/v1/status", "/", "/openapi.json")]


def status(worker, call, token=None, **headers):
    method, path, body = call
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.request(method, worker.url + path, json=body, headers=headers, trust_env=False).status_code


def test_one_token_selects_and_reads_and_the_other_also_changes(site, tmp_path):
    (path := tmp_path / "token").write_text("admin-secret\r\n")
    worker = site.serve(token="read-secret", admin_token_file=path, roles="select", log_level="debug")
    tokens = (None, "wrong", "read-secret", "admin-secret")
    for call in (SELECT, *READS):
        assert [status(worker, call, token) for token in tokens] == [401, 401, 200, 200]
    assert [status(worker, CHANGE, token) for token in tokens] == [401, 401, 403, 200]
    assert [status(worker, ("GET", probe, None)) for probe in ("/healthz", "/readyz")] == [200, 200]
    assert "-secret" not in worker.log + worker.metrics().text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
        {"Host": "evil.example"},
    ],
)
def test_a_web_page_cannot_change_an_experiment_on_loopback(shared, name, headers):
    shared.declare(name, "ab")
    path = f"/v1/experiments/{name}"
    calls = [("POST", f"{path}/arms/a/pause", None), ("PUT", path, {"arms": ["x"]}), ("DELETE", path, None)]
    assert [status(shared, call, **headers) for call in calls] == [403] * 3
    assert (shared.experiment(name)["arms"], shared.experiment(name)["paused"]) == (["a", "b"], [])


def test_off_loopback_it_needs_a_token_or_no_auth_and_then_nothing_changes(site):
    listen = f"0.0.0.0:{free_port()}"
    refused = site.run("serve", listen=listen, check=False)
    assert refused.returncode == 1
    assert "--no-auth" in refused.stderr
    worker = site.serve("--no-auth", listen=listen, roles="select")
    assert [status(worker, call) for call in (SELECT, READS[0], CHANGE)] == [200, 200, 403]
