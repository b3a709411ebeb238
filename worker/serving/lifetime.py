"""What the processes of both doors do alike: get a first snapshot, and keep it fresh until they stop."""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop

from worker import allocator
from worker.schema.definitions import Definition
from worker.serving.shard_snapshot import INTERVAL
from worker.serving.snapshot import Snapshot
from worker.settings import Settings
from worker.store.startup import wait_for_store
from worker.store.store import Store
from worker.telemetry.board import Slot

_SLOW_INTERVAL = 0.5


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    # A scrape is rendered in a thread. It must give way to requests sooner than Python's 5 ms.
    sys.setswitchinterval(0.0005)
    allocator.tune(8 << 20)
    # Not `uvloop.run`: after a failure it would wait for threads that never end, and the process live on.
    uvloop.new_event_loop().run_until_complete(main)


async def first_snapshot(
    settings: Settings,
    slot: Slot,
    stop: threading.Event,
    definitions: dict[str, Definition] | None = None,
    restore: Callable[[Store], None] | None = None,
) -> Snapshot | None:
    """None if told to stop first."""
    # A thread for each shard, should they all hang, and some for reports and changes.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(256))
    if not (store := await asyncio.to_thread(wait_for_store, settings, slot, stop, definitions, restore)):
        return None
    snapshot = Snapshot(store)
    while not stop.is_set():
        slot.beat()
        await snapshot.load()
        if snapshot.read_at:
            return snapshot
        await asyncio.sleep(INTERVAL)
    return None


async def until_stopped(
    snapshot: Snapshot, stop: threading.Event, is_eager: bool, chore: Callable[[], None] = lambda: None
) -> None:
    """A process that is not eager follows the store slowly, and freshens the snapshot when it needs it."""
    following = asyncio.create_task(snapshot.keep_fresh(0.0 if is_eager else _SLOW_INTERVAL))
    while not stop.is_set() and not following.done():
        chore()
        await asyncio.wait([following], timeout=0.25)
    if following.done():
        following.result()
