"""A process that answers HTTP. It listens at once, so that the probes speak while Redis is awaited."""

import asyncio
import socket
import threading
from contextlib import nullcontext
from functools import partial
from typing import Any

import structlog
import uvicorn

from worker.backup.keeper import Keeper
from worker.schema.definitions import Definition
from worker.serving import monitor
from worker.serving.api import Api
from worker.serving.connections import Connections
from worker.serving.http import App
from worker.serving.lifetime import first_snapshot, run_loop, until_stopped
from worker.serving.protocol import HttpProtocol
from worker.serving.selector import Selector
from worker.settings import Settings
from worker.store import upkeep
from worker.store.migration.steps import see_through
from worker.telemetry.board import Slot

log = structlog.get_logger()
UVICORN: dict[str, Any] = {
    "ws": "none",
    "lifespan": "off",
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,
    "server_header": False,
    # Longer than load balancers keep an idle connection, so that they are the ones to close it.
    "timeout_keep_alive": 620,
    "timeout_graceful_shutdown": 10,
}


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # the process's own handler sets `stop`


def run(
    settings: Settings,
    slot: Slot,
    stop: threading.Event,
    listener: socket.socket,
    first: dict[str, Definition] | None,
) -> None:
    """`first` is given to one process only, which applies those definitions, keeps the experiments topic
    and watches the lag.
    """
    keeper = None if first is None else Keeper(slot, stop, first)

    def is_ready() -> bool:
        if "select" in settings.roles:
            return bool(slot["serving"]) and slot.board.total("serving") == settings.processes
        return bool(slot["serving"] and slot.board.total("joined"))

    async def serve() -> None:
        api = Api(slot, is_ready)
        app = App(settings, slot, api)
        connections = Connections()
        protocol: Any = partial(HttpProtocol, connections, slot)
        server = _Server(uvicorn.Config(app, http=protocol, **UVICORN))
        expiring = asyncio.create_task(connections.expire_forever())
        listening = asyncio.create_task(server.serve([listener]))
        snapshot = await first_snapshot(settings, slot, stop, first, keeper.start if keeper else None)
        if snapshot:
            api.load(snapshot)
            app.load(Selector(snapshot))
            slot["serving"] = True
            if first is not None:
                log.info("Serving", url=f"http://{settings.listen}")
                threading.Thread(target=monitor.watch, args=(snapshot.store, slot, stop), daemon=True).start()
                threading.Thread(target=see_through, args=(snapshot.store, stop), daemon=True).start()
                threading.Thread(
                    target=upkeep.stand_in, args=(snapshot.store.catalogs, stop), daemon=True
                ).start()

            def chore() -> None:
                slot.beat()
                slot.observe("http", app.latencies)

            await until_stopped(snapshot, stop, "select" in settings.roles, chore)
        server.should_exit = True
        await listening
        expiring.cancel()
        if snapshot:
            await snapshot.freshen()  # flushes the last selections
        if keeper:
            keeper.close()

    run_loop(serve())
