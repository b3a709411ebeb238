"""`serve`: forks the worker's processes, replaces one that dies or hangs, and drains them on SIGTERM.

It holds no client and starts no thread, which is what makes forking safe.
"""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import structlog

from worker import kafka
from worker.backup.keeper import after_restoring
from worker.errors import UserError
from worker.ingest import loop
from worker.schema.definitions import read_definitions
from worker.schema.events import read_mapping
from worker.serving import responder, server
from worker.serving.access import Access
from worker.settings import Settings
from worker.telemetry.board import Board, Slot

log = structlog.get_logger()
Job = Callable[[Settings, Slot, threading.Event], None]
_REFUSED = 78  # the exit code of a process that must not be started again (EX_CONFIG)
_HUNG_SECONDS = 120
_DRAIN_SECONDS = 20
_COLLECT_SECONDS = 10


@dataclass
class _Child:
    name: str
    job: Job
    slot: Slot
    process: BaseProcess | None = None
    started_at: float = -1.0


def _listen(settings: Settings) -> socket.socket:
    try:
        host, port = settings.listen
        if host == "::" and not socket.has_dualstack_ipv6():
            host = "0.0.0.0"  # `[::]` is every address, also where IPv6 is turned off
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=host == "::")
    except OSError as error:
        raise UserError(f"cannot listen on {settings.listen}: {error.strerror}. Set --listen.") from None


def _jobs(settings: Settings, listener: socket.socket) -> dict[str, Job]:
    first = read_definitions(settings.experiments) if settings.experiments else {}
    jobs: dict[str, Job] = {"http-0": partial(server.run, listener=listener, first=first)}
    for number in range(settings.processes):
        if "select" in settings.roles:
            jobs.setdefault(f"http-{number}", partial(server.run, listener=listener, first=None))
            jobs[f"responder-{number}"] = responder.run
        if "ingest" in settings.roles:
            jobs[f"ingest-{number}"] = partial(after_restoring, loop.run)
    return jobs


def _live(
    settings: Settings,
    child: _Child,
    listener: socket.socket,
    lifeline: tuple[int, int],
    stop: threading.Event,
) -> None:
    """The fork has given it a `stop` of its own, and the signal handlers that set it."""
    os.close(lifeline[1])

    def die_with_the_supervisor() -> None:
        while not wait([lifeline[0]], _COLLECT_SECONDS):
            gc.collect()  # kafka-python leaves the socket of each refused connection open, in a cycle
        os._exit(1)

    threading.Thread(target=die_with_the_supervisor, daemon=True).start()
    structlog.contextvars.bind_contextvars(process=child.name)
    if not child.name.startswith("http"):
        listener.close()
    if child.name.startswith("ingest") and "select" in settings.roles:
        os.nice(5)  # where they share a core, a backlog gives way to requests
    # A batch is many short-lived objects without cycles; collecting while it is built only costs time.
    gc.freeze()
    gc.set_threshold(200_000)
    try:
        child.job(settings, child.slot, stop)
    except UserError as error:
        log.error("Refusing to run", cause=str(error))
        os._exit(_REFUSED)
    except Exception:
        log.exception("The process failed")
        os._exit(1)
    os._exit(0)  # without waiting for threads that wait for a server


def serve(settings: Settings) -> None:
    # Faults in the settings are told now, once, and not by every process.
    Access(settings)
    kafka.client_config(settings)
    read_mapping(settings.mapping)
    listener, lifeline, stop = _listen(settings), os.pipe(), threading.Event()
    jobs = _jobs(settings, listener)
    board = Board(len(jobs))
    children = [_Child(name, job, Slot(board, row)) for row, (name, job) in enumerate(jobs.items())]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    log.info("Starting", roles=",".join(sorted(settings.roles)), namespace=settings.namespace)
    try:
        while not stop.is_set():
            for child in children:
                if _needs_start(child):
                    child.slot.beat()
                    child.process = multiprocessing.get_context("fork").Process(
                        target=_live, args=(settings, child, listener, lifeline, stop), name=child.name
                    )
                    child.process.start()
                    child.started_at = time.monotonic()
            wait([child.process.sentinel for child in children if child.process], timeout=0.25)
    finally:
        listener.close()
        _drain([child.process for child in children if child.process])


def _needs_start(child: _Child) -> bool:
    if process := child.process:
        if process.exitcode == _REFUSED:
            sys.exit(1)
        if process.is_alive():
            if time.monotonic() - child.slot["beat"] > _HUNG_SECONDS:
                process.kill()
            return False
        log.error("A process has died or hung; starting another", name=child.name, exit_code=process.exitcode)
        child.slot["process_restarts"] += 1
        child.slot["serving"], child.process = False, None
    return time.monotonic() - child.started_at > 1  # one that dies at once must not spin


def _drain(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _DRAIN_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    log.info("Stopped")
