"""Release 0.1.0 itself, from this repository's history. Its store has format 1.

old = serve_old(site)                   # a Worker, as site.serve() gives
run_old(site, "pause", "home", "blue")  # a command, as site.run() runs it
"""

import atexit
import functools
import io
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.worker import Worker
from worker.sandbox.options import CLI

COMMIT = "5a4517a76b1c288fc5ec87fe5485e90a104600b8"

_FILL = """
import json, sys
from msgspec.structs import replace
from tests.support.direct import Direct
from worker.sandbox.options import parse
from worker.schema.definitions import Definition

options, records, definitions, cuts = json.load(sys.stdin)
direct = Direct(parse(options))
for name, definition in definitions.items():
    direct.store.define(name, Definition(**definition))
direct.count(*records)
for name, spans in cuts.items():
    direct.store.catalog_of(name).edit(name, lambda old: replace(old, cuts=spans))
"""


def _git(*args):
    return subprocess.run(["git", *args], cwd=Path(__file__).parents[2], capture_output=True)


@functools.cache
def _folder():
    if _git("cat-file", "-e", COMMIT).returncode:  # a shallow clone
        _git("fetch", "--depth=1", "origin", COMMIT)
    archive = _git("archive", COMMIT, "worker", "tests/support")
    assert not archive.returncode, f"this test needs commit {COMMIT}: run it in a clone that has the history"
    folder = tempfile.mkdtemp(prefix="bandit-0.1.0-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def old_env(site, **options):
    """With this environment, the interpreter finds that release before the installed one."""
    return site.env(**options) | {"PYTHONPATH": _folder()}


def serve_old(site, *args, wait=True, **options):
    worker = site.enter_context(Worker(old_env(site, **options), *args))
    site.workers.append(worker)
    return worker.wait_ready() if wait else worker


def run_old(site, *args, check=True, **options):
    command = [*CLI, *map(str, args)]
    done = subprocess.run(command, env=old_env(site, **options), timeout=120, capture_output=True, text=True)
    assert not (check and done.returncode), f"{args} ended with {done.returncode}:\n{done.stderr}"
    return done


def fill_old(site, records, definitions=None, cuts=None):
    """Counts the records without Kafka, as `Direct.count` does. The cuts are stored, and not yet made."""
    given = json.dumps([site.options, records, definitions or {}, cuts or {}])
    subprocess.run([sys.executable, "-P", "-c", _FILL], env=old_env(site), input=given, text=True, check=True)
