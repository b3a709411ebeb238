"""What `serve` does about format 1: it converts the store as it starts, and then sees the upgrade through."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import structlog

from worker.errors import UnavailableError, UserError
from worker.settings import Settings
from worker.store.connection import connect
from worker.store.identity import new_identity
from worker.store.migration import format1, requirements, retirement, upgrade
from worker.store.migration.bridge import Bridge
from worker.store.shard import Shard
from worker.store.store import Store

log = structlog.get_logger()
_BUSY_SECONDS, _IDLE_SECONDS = 0.2, 1.0


def open_upgraded(settings: Settings, beat: Callable[[], None], stop: threading.Event) -> Store:
    """The store, with all that operators have said to old replicas so far."""

    def go_on() -> None:
        beat()
        if stop.is_set():
            raise UnavailableError("told to stop; the next replica to start takes up the upgrade")

    with closing(connect(settings)) as client:
        identity, shards = upgrade.planned(client, settings)
        if shards:
            upgrade.upgrade(client, identity, shards, go_on)
    store = Store(settings)
    for catalog in store.catalogs:
        with catalog.shard.session() as session:
            if format1.is_held(marker := format1.read_marker(session)):
                Bridge(catalog).carry_all(session, marker)
    return store


def see_through(store: Store, stop: threading.Event) -> None:
    """Runs until told to stop, since format 1 can come back: an old replica puts it into an emptied Redis."""
    bridges, wait = list(map(Bridge, store.catalogs)), 0.0
    while not stop.wait(wait):
        wait = _IDLE_SECONDS
        for index, bridge in enumerate(bridges):
            is_upgrading = bool(store.catalogs[index].identity.get("beside"))
            try:
                if _step(store, index, bridge):
                    wait = _BUSY_SECONDS
            except (UnavailableError, UserError) as error:
                if is_upgrading or isinstance(error, UserError):  # else the snapshot tells of it
                    log.warning("The upgrade of the store is waiting", cause=str(error))
            except Exception:
                log.exception("The upgrade of the store failed unexpectedly")


def _step(store: Store, index: int, bridge: Bridge) -> bool:
    """True while old replicas can use the shard."""
    catalog = store.catalogs[index]
    with catalog.shard.session() as session:
        marker = format1.read_marker(session)
        is_open = marker.get("format") == format1.FORMAT
        if is_open and not format1.needs_conversion(session):
            bridge.carry_all(session, marker)
            if retirement.call_roll(session, marker):
                retirement.close(session, marker)
            return True
    if is_open:
        identity = {field: catalog.identity[field] for field in new_identity(1, False)}
        identity["beside"] = catalog.identity.get("beside", "")
        upgrade.upgrade(store.client, identity, [catalog.shard], lambda: None)
    elif "retiring" in marker:
        retirement.delete_old_keys(catalog)
        log.info("No replica of release 0.1.0 is left; deleted the keys of format 1", shard=index)
    return is_open


def unconverted_shards(client: Any, settings: Settings) -> list[Shard]:
    return upgrade.planned(client, settings)[1]


def findings(client: Any, settings: Settings, shards: list[Shard]) -> Iterator[tuple[str, str]]:
    """For `check`, given the `unconverted_shards`. There are none unless the store has keys of format 1."""
    first = Shard(client, settings, 0, 1)
    with first.session() as session:
        marker = format1.read_marker(session)
    if shards:
        yield "note", "the store has format 1; `serve` will upgrade it. See the changelog first"
    elif format1.has_keys(marker):
        yield "note", "the store is upgraded, and keeps its old keys until no replica of 0.1.0 is left"
    else:
        return
    for fault in requirements.unmet(client, shards or [first]):
        yield "MEND", fault
