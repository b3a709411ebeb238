"""Finds programs and Kafka's jars, and downloads those that are missing into a per-user cache."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from rich.console import Console

from worker.errors import UnavailableError, UserError
from worker.sandbox.process import Process
from worker.store.connection import OLDEST_REDIS

KAFKA_VERSION = "4.3.1"
OLDEST_JAVA = 17
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


def cached(name: str, what: str, fill: Callable[[Path], None]) -> Path:
    """A folder of the cache, filled by one process at a time. What an interrupted fill left is discarded."""
    try:
        import platformdirs
    except ImportError:
        raise UserError('Local servers need the extra [demo]: in a clone, pip install ".[demo]"') from None
    folder = platformdirs.user_cache_path("bandit-worker", ensure_exists=True) / name
    complete = folder / ".complete"
    if complete.exists():
        return folder
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"Downloading {what} into {folder} (first start only)")
    with console.status(""), folder.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            complete.touch()
    return folder


def find_program(name: str, package: str | None = None) -> Path:
    """The program on PATH, else that of conda-forge's `package` (by default, the one of the same name)."""
    found = shutil.which(name)
    return Path(found) if found else from_conda_forge(package or name) / name


def from_conda_forge(package: str) -> Path:
    """The folder of the package's programs. A version may follow its name, as in `redis-server 6.*`."""

    async def install(prefix: Path) -> None:
        import rattler

        downloads = prefix / ".downloads"
        try:
            records = await rattler.solve(
                ["conda-forge"],
                [package],
                gateway=rattler.Gateway(cache_dir=downloads),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, prefix, cache_dir=downloads, show_progress=False)
        except Exception as error:  # rattler's errors share no base class
            raise UnavailableError(
                f"{package} could not be had from conda-forge; install it and put it on PATH: {error}"
            ) from error
        shutil.rmtree(downloads)

    name = re.sub(r"[^\w-]+", "-", package).strip("-")
    return cached(name, f"{package} from conda-forge", lambda prefix: asyncio.run(install(prefix))) / "bin"


def find_java() -> Path:
    java = find_program("java", "maven")  # that package brings a JDK, so one download serves for both
    answer = subprocess.run([java, "-XX:-UsePerfData", "-version"], capture_output=True, text=True)
    version = re.search(r'version "(\d+)', answer.stderr)
    return java if version and int(version[1]) >= OLDEST_JAVA else from_conda_forge("maven") / "java"


def find_redis() -> Path:
    program = find_program("redis-server")
    version = re.search(
        r" v=(\d+)", subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    )
    is_new_enough = version and int(version[1]) >= OLDEST_REDIS
    return program if is_new_enough else from_conda_forge("redis-server") / "redis-server"


def kafka_jars() -> Path:
    def resolve(folder: Path) -> None:
        path = f"{find_java().parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        env = os.environ | {"PATH": path, "JAVA_HOME": ""}
        command = [find_program("mvn", "maven"), "--batch-mode", "--quiet", "--file", folder / "pom.xml"]
        (folder / "pom.xml").write_text((resources.files(__package__) / "pom.xml").read_text())
        options = [f"-Dkafka.version={KAFKA_VERSION}", f"-Dmaven.repo.local={folder / 'downloads'}"]
        Process("Maven", [*command, *options, _COPY_JARS], env=env).run()
        shutil.rmtree(folder / "downloads")

    return cached(f"kafka-{KAFKA_VERSION}", f"Apache Kafka {KAFKA_VERSION} with Maven", resolve) / "jars"
