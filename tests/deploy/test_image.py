import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import eventually
from tests.support.deploy import ROOT, instructions, run


def build(root):
    """The build stage's COPY and RUN steps. Returns the folder of the new environment's programs."""
    source = root / instructions("WORKDIR")[0].lstrip("/")
    source.mkdir()
    context = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")}
    for *names, target in (step.split() for step in instructions("COPY") if "--from" not in step):
        assert set(names) <= context
        for name in names:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for step in instructions("RUN"):
        # Compiling every module would double this test's time.
        env = os.environ | {"PATH": path, "PIP_COMPILE": "false"}
        run("sh", "-c", step.replace("/opt/", f"{root}/opt/"), cwd=source, env=env)
    shutil.rmtree(source)
    return root / "opt/venv/bin"


def test_the_install_steps_give_a_worker_and_its_traffic_without_the_demo_extra(image, tmp_path):
    programs = build(tmp_path)
    installed = {path.name for path in tmp_path.glob("opt/venv/lib/*/site-packages/*")}
    assert "numpy" in installed
    assert not installed & {"confluent_kafka", "matplotlib", "rattler", "pip", "deploy", "tests"}

    servers = {"BANDIT_KAFKA": "kafka:9092", "BANDIT_REDIS": "redis://redis:6379", "BANDIT_NO_AUTH": "true"}
    worker = image.serve(json.loads(instructions("CMD")[0]), servers, programs=programs).wait_ready()
    assert "<script>" in worker.http.get("/").text
    traffic = image.command(["demo", "--worker", "http://worker:8080"], programs, worker=worker.url[7:])
    run(*traffic, "--duration", "0.3", env=image.environment(servers))
    eventually(lambda: worker.experiment("banners")["impressions"] > 0)

    program, *args = json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])
    check = [programs / program, *args]
    run(*check, env=worker.env)
    assert worker.stop() == 0
    assert subprocess.run(check, env=worker.env, capture_output=True).returncode == 1


def test_the_image_does_not_run_as_root():
    assert int(instructions("USER")[-1].partition(":")[0]) > 0
