"""A stand-in for a container engine, and the programs that check deploy/."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.worker import Worker
from worker.sandbox.options import environment
from worker.sandbox.process import free_port

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def promtool(*args, **options):
    assert shutil.which("promtool"), "promtool is not on PATH; on Debian it is in the package prometheus"
    return run("promtool", *args, **options)


def instructions(kind):
    """What follows each such keyword in the Dockerfile."""
    return re.findall(rf"^{kind} (.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)


class Image:
    """Runs what a container of the image would, with the site's servers and `root` for its file system."""

    def __init__(self, site, root):
        self.site, self.root = site, root

    def mount(self, path, text):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def localise(self, text, **hosts):
        """Paths go under the root, and each `host:port` of the container network becomes an address here."""
        options = self.site.options
        hosts = {"kafka": options["kafka"], "redis": options["redis"].removeprefix("redis://"), **hosts}
        text = re.sub(r"\b([a-z]+):\d+$", lambda found: hosts[found[1]], text)
        return f"{self.root}{text}" if text.startswith("/") else text

    def environment(self, given):
        built_in = dict(pair.split("=") for pair in shlex.split(instructions("ENV")[0]))
        listen = built_in["BANDIT_LISTEN"].replace(instructions("EXPOSE")[0], str(free_port()))
        own = environment({"listen": listen, "namespace": self.site.options["namespace"]})
        return own | {name: self.localise(value) for name, value in given.items()}

    def command(self, args, programs=Path(sys.executable).parent, **hosts):
        (program,) = json.loads(instructions("ENTRYPOINT")[0])
        return [programs / program, *(self.localise(arg, **hosts) for arg in args)]

    def serve(self, args, given, **where):
        worker = Worker(self.environment(given))
        worker.command = self.command(args, **where)
        self.site.workers.append(self.site.enter_context(worker))
        return worker
