"""A shard's identity, the store's settings, and its experiments' records.

Kafka cannot give these back, so every process remembers them and puts back whatever Redis loses.
"""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import structlog

from worker.errors import UnavailableError, UserError
from worker.schema.definitions import UNDECLARED, Record
from worker.schema.limits import ARMS_PER_EXPERIMENT
from worker.schema.store_settings import Stored, in_force, merge
from worker.store.scripts import FORMAT
from worker.store.shard import Shard, StaleError

log = structlog.get_logger()
_IDENTITY = ("format", "id", "shards", "start", "imported")
_decode = msgspec.json.Decoder(Record).decode
_decode_settings = msgspec.json.Decoder(Stored).decode


def new_token() -> str:
    return secrets.token_hex(6)


def refuse_other_format(found: str) -> None:
    if found != str(FORMAT):
        raise UserError(
            f"the store has format version {found}, and this release knows only {FORMAT}: "
            "upgrade bandit-worker. Nothing was changed."
        )


class Catalog:
    def __init__(self, shard: Shard, identity: dict[str, str]) -> None:
        self.shard = shard
        self.identity = identity
        # Replaced, never changed in place, so that other threads may read it.
        self.records: dict[str, Record] = {}
        self.stored_settings: Stored = {}
        self.in_force = in_force({}, shard.settings.store_defaults())
        # Changes with every record and setting. Scripts compare it, so none judges by outdated ones.
        self.config = ""
        self._lock = threading.RLock()

    def __getitem__(self, experiment: str) -> Record:
        return self.records.get(experiment, UNDECLARED)

    def sync(self) -> None:
        """Learns what Redis has that is newer, and puts back what it has lost."""
        with self._lock:
            while True:
                meta = self.shard.read("meta")
                self._adopt(meta)
                if self.identity.keys() - meta.keys():
                    if self.config and not meta:
                        log.warning("Redis was emptied; putting the store back", shard=self.shard.index)
                    identity = self.identity | {"born": new_token()}
                    self.shard.run("create", {"identity": identity, "config": new_token()})
                elif meta["config"] == self.config:
                    return
                elif self._merge_settings(meta) and self._merge():
                    self.config = meta["config"]

    def configure(self, settings: Stored) -> None:
        with self._lock:
            self.stored_settings = merge(self.stored_settings, settings)
            self.config = "outdated"
            self.sync()

    def caps(self) -> dict[str, int]:
        return {
            "arms": ARMS_PER_EXPERIMENT,
            "segments": self.in_force.max_segments,
            "experiments": self.shard.share(self.in_force.max_experiments),
            "cells": self.shard.share(self.in_force.max_cells),
        }

    def start_time(self, wanted: float) -> float:
        """Where reading starts. The first to ask decides."""
        with self._lock:
            self.identity.setdefault("start", repr(wanted))
            self.sync()
            return float(self.identity["start"])

    def edit(self, experiment: str, change: Callable[[Record], Record], purge: bool = False) -> Record:
        with self._lock:
            while True:
                self.sync()
                old = self[experiment]
                if (new := change(old)) == old and not purge:
                    return old
                # Revisions follow the clock, so they still grow after Redis has lost the newest.
                revision = max(old.revision + 1, int(time.time() * 1000))
                new = msgspec.structs.replace(new, revision=revision)
                if purge:
                    new = msgspec.structs.replace(new, purge=revision, purged_before={})
                with suppress(StaleError):
                    self._write(experiment, old, new, purge_here=purge)
                    self.sync()
                    return self[experiment]

    def _adopt(self, meta: dict[str, str]) -> None:
        if not meta:
            return
        refuse_other_format(meta.get("format", "none"))
        if "importing" in meta:
            raise UnavailableError(
                "an import is under way; if it was interrupted, run it again with --replace"
            )
        if meta["shards"] != self.identity["shards"]:
            raise UserError(f"the store now has {meta['shards']} shards, not {self.identity['shards']}")
        if "imported" in meta and meta["id"] != self.identity["id"]:
            self.identity, self.records = {}, {}
        self.identity = self.identity | {field: meta[field] for field in _IDENTITY if field in meta}

    def _merge_settings(self, meta: dict[str, str]) -> bool:
        """The higher revision of each setting wins. False if Redis lacked one, and must be read again."""
        text = meta.get("settings", "{}")
        theirs = _decode_settings(text)
        self.stored_settings = merged = merge(self.stored_settings, theirs)
        self.in_force = in_force(merged, self.shard.settings.store_defaults())
        if merged != theirs:
            settings = msgspec.json.encode(merged).decode()
            with suppress(StaleError):
                self.shard.run("configure", {"expected": text, "settings": settings, "config": new_token()})
        return merged == theirs

    def _merge(self) -> bool:
        """The higher revision of each record wins. False if another process got in between."""
        stored = {name: int(revision) for name, revision in self.shard.read("revisions").items()}
        for name, mine in self.records.items():
            if stored.get(name, 0) < mine.revision:
                theirs = self._fetch([name]).get(name, UNDECLARED)
                if theirs.revision < mine.revision:
                    log.warning("Redis lost a change to an experiment; putting it back", experiment=name)
                    try:
                        self._write(name, theirs, mine, purge_here=False)
                    except StaleError:
                        return False
        newer = [name for name, revision in stored.items() if revision > self[name].revision]
        for start in range(0, len(newer), 50):
            fetched = self._fetch(newer[start : start + 50]).items()
            self.records = self.records | {
                name: new for name, new in fetched if new.revision > self[name].revision
            }
        return True

    def _fetch(self, names: list[str]) -> dict[str, Record]:
        values = self.shard.call("hmget", self.shard.keys["definitions"], names)
        return {name: _decode(value) for name, value in zip(names, values, strict=True) if value}

    def _write(self, experiment: str, old: Record, new: Record, purge_here: bool) -> None:
        arguments = {
            "name": experiment,
            "expected": old.revision,
            "revision": new.revision,
            "config": new_token(),
            "declared": new.definition is not None,
            "cut": new.cuts != old.cuts,
            "purge": new.purge != old.purge,
            "purge_here": purge_here,
        }
        self.shard.run("define", arguments, msgspec.json.encode(new), experiments=[experiment])
