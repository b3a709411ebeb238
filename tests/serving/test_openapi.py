import subprocess
import sys


def test_schemathesis_finds_no_server_error_and_no_answer_off_the_description(worker, tmp_path):
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    options = [
        f"--checks={checks}",
        "--max-examples=20",
        "--generation-deterministic",
        "--phases=fuzzing,stateful",
    ]
    run = subprocess.run(
        [*command, f"{worker.url}/openapi.json", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Traceback" not in worker.log
    assert worker.call("GET", "/v1/experiments").json(), "no call got as far as the store"
