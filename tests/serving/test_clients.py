"""The standard HTTP clients of other languages, with their defaults."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.deploy import run

CLIENTS = Path(__file__).parent / "clients"
COMMANDS = {
    "java": lambda url, body: ["java", CLIENTS / "Select.java", url, body],
    "go": lambda url, body: ["go", "run", CLIENTS / "select.go", url, body],
    "node": lambda url, body: ["node", CLIENTS / "select.mjs", url, body],
    "curl": lambda url, body: ["curl", "-sS", "-w", "\n", "-d", body, url, url],
    "curl-http2": lambda url, body: ["curl", "-sS", "--http2", "-w", "\n", "-d", body, url, url],
}


@pytest.mark.parametrize("client", COMMANDS)
def test_a_standard_client_can_select(shared, name, client):
    command = COMMANDS[client](f"{shared.url}/v1/select", json.dumps({"experiment": name, "arms": ["a"]}))
    assert shutil.which(command[0]), f"{command[0]} is not on PATH; .ci/run names its Debian package"
    answers = [json.loads(line) for line in run(*command).splitlines()]
    assert [answer.get("arm", answer) for answer in answers] == ["a", "a"]
