"""Child processes and scratch folders that do not outlive this process, even if it is killed."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from worker.errors import UnavailableError

HOST = "127.0.0.1"


def is_free(port: int, host: str = HOST) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    """A port below the ephemeral range, so that no client takes it while its server restarts."""
    return next(filter(is_free, random.SystemRandom().sample(range(10_000, 32_000), 100)))


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C, SIGTERM or a closed terminal leaves this block quietly, through its clean-up."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def _watchdog(script: str, argument: object) -> subprocess.Popen[bytes]:
    """A shell that runs the script once its input closes, which the kernel sees to however we die."""
    return subprocess.Popen(
        ["/bin/sh", "-c", f"read _; {script}", "watchdog", str(argument)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


class Process:
    """A program in a process group of its own, with a scratch folder that holds its log.

    `with` starts it, and at the end kills it and removes the folder. In between it can be stopped or
    killed and started again. Subclasses write their files into `folder` and then set `command`.
    """

    def __init__(
        self, name: str, command: Sequence[object] = (), ready: str = "", env: Mapping[str, str] | None = None
    ) -> None:
        """`start` waits for the text `ready` in the log. `env`, if given, is the whole environment."""
        self.name, self.command, self.ready, self.env = name, command, ready, env
        self.folder = Path(tempfile.mkdtemp(prefix="bandit-sandbox-"))
        self._sweeper = _watchdog('sleep 1; rm -rf "$1"', self.folder)  # after its writers are dead
        self._log = self.folder / "log"
        self._log.touch()
        self._killer: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> str:
        """Standard output and error, of all starts."""
        return self._log.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._killer is not None and self.child.poll() is None

    def start(self, timeout: float = 120) -> None:
        self.kill()
        earlier = len(self.log)
        with self._log.open("ab") as log:
            self.child = subprocess.Popen(
                [str(word) for word in self.command],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._killer = _watchdog('kill -s KILL -- "-$1"', self.child.pid)
        deadline = time.monotonic() + timeout
        while self.ready not in self.log[earlier:]:
            if not self.running or time.monotonic() > deadline:
                raise self.failure("did not start")
            time.sleep(0.02)

    def run(self) -> None:
        """Runs a program that ends by itself."""
        with self:
            if self.child.wait():
                raise self.failure("failed")

    def failure(self, what: str) -> UnavailableError:
        return UnavailableError(
            "\n  ".join([f"{self.name} {what}. Its log ends:", *self.log.splitlines()[-15:]])
        )

    def stop(self, timeout: float = 60) -> int:
        """Sends SIGTERM to the first process, as an init system would, and returns its exit status."""
        self.child.terminate()
        self.thaw()
        try:
            return self.child.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """Sends SIGKILL to the whole group."""
        if self._killer:
            self._signal(signal.SIGKILL)
            self._killer.kill()
            self._killer.communicate()
            self._killer = None
            self.child.wait()

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self.child.pid, number)

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._sweeper.kill()
        self._sweeper.communicate()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check(processes: Sequence[Process]) -> None:
    for process in processes:
        if not process.running:
            raise process.failure("has ended")
