"""What a worker does to the store as it starts: it gives it its settings and its `--experiments` file."""

import threading
import time
from collections.abc import Callable
from functools import partial

import msgspec
import structlog
from msgspec.structs import replace

from worker.errors import UnavailableError, UserError
from worker.schema.changes import differences, reapplied
from worker.schema.definitions import UNDECLARED, Definition, Record
from worker.schema.store_settings import former_window, revise
from worker.settings import Settings
from worker.store.migration.steps import open_upgraded
from worker.store.store import Store
from worker.telemetry.board import Slot

log = structlog.get_logger()


def wait_for_store(
    settings: Settings,
    slot: Slot,
    stop: threading.Event,
    definitions: dict[str, Definition] | None = None,
    restore: Callable[[Store], None] | None = None,
) -> Store | None:
    """Opens the store once Redis is there, and once the one process with `definitions` has applied them.

    That process first has `restore` give the store what it has lost. None if told to stop first.
    """
    store = None
    while not stop.is_set():
        slot.beat()
        try:
            if not store and (definitions is not None or slot.board.total("applied")):
                opened = Store(settings) if definitions is None else open_upgraded(settings, slot.beat, stop)
                if restore:
                    restore(opened)
                store = opened
            if store:
                if definitions is not None and not slot["applied"]:
                    apply_file(store, definitions)
                    _apply_settings(store, settings)
                    slot["applied"] = True
                return store
            stop.wait(0.02)
        except UnavailableError as error:
            log.warning("Waiting for Redis", cause=str(error))
            stop.wait(0.5)
    return None


def _apply_settings(store: Store, settings: Settings) -> None:
    given = settings.given_for_store()
    if "ingest" in settings.roles:
        given["reading"] = settings.reading()
    old = store.stored_settings()
    new = revise(old, given, settings.store_defaults(), time.time())
    # Until something is counted there is no decision to keep the old window, and a backlog gets the new one.
    has_counted = any(catalog.shard.read("counters").get("events") for catalog in store.catalogs)
    store.configure(new | former_window(old, new) if has_counted else new)
    changed = (name for name in old if old[name].value != new[name].value)
    if changes := {name: {"from": old[name].value, "to": new[name].value} for name in changed}:
        log.warning("Changed the store's settings", settings=changes)


def apply_file(store: Store, definitions: dict[str, Definition]) -> None:
    changes: dict[str, list[str]] = {}

    def change(name: str, old: Record) -> Record:
        try:
            new = reapplied(old.definition, old.applied, definitions[name])
        except msgspec.ValidationError as error:
            raise UserError(
                f"--experiments: what has changed in {name!r} does not fit the changes made to it since the "
                f"file was last applied: {error}. Change the file, or state the whole definition with "
                "`bandit-worker apply`."
            ) from None
        changes[name] = list(differences(old.definition, new)) if new else []
        return replace(old, definition=new, applied=definitions[name])

    for name in definitions:  # one fault refuses the whole file
        change(name, store.record(name))
    for name in definitions:
        # A store that does not know the experiment may have lost it, and with it changes made since.
        store.edit(name, partial(change, name), is_default=store.record(name) == UNDECLARED)
    if definitions:
        # In one line, since a message that repeats is soon left out of the log.
        made = {name: lines for name, lines in changes.items() if lines}
        log.info("Applied the experiments file where it has changed", changes=made)
