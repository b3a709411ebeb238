"""Opening the store, and what an operator may change in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from msgspec.structs import replace

from worker.errors import UnavailableError, UserError
from worker.schema.batch import Cutoffs
from worker.schema.definitions import Definition, Record
from worker.schema.store_settings import Stored, StoreSettings, merge
from worker.settings import Settings
from worker.store import recount
from worker.store.catalog import Catalog
from worker.store.connection import address, connect, reaching, refuse_eviction
from worker.store.identity import (
    Identity,
    new_identity,
    refuse_other_format,
    refuse_other_shards,
    refuse_unconverted,
)
from worker.store.keys import shard_of
from worker.store.migration import bridge, format1
from worker.store.replicas import Replicas
from worker.store.shard import Shard

_CLUSTER_SHARDS = 16


def stored_meta(client: Any, settings: Settings) -> dict[str, str]:
    """The first shard's `meta`; empty if there is no store yet. Refuses a store that is unsafe to use."""
    with reaching(settings):
        refuse_eviction(client)
    shard = Shard(client, settings, 0, 1)
    with shard.session() as session:
        if (found := format1.read_marker(session).get("format")) == format1.FORMAT:
            refuse_unconverted(session)
        elif found:
            refuse_other_format(found)
    if "shards" not in (meta := shard.read("meta")):
        return {}
    refuse_other_shards(settings, int(meta["shards"]))
    return meta


def stored_shards(client: Any, settings: Settings) -> int | None:
    """How many shards the store has; None if there is no store yet."""
    return int(meta["shards"]) if (meta := stored_meta(client, settings)) else None


def layout(client: Any, settings: Settings, shards: int | None = None) -> Identity:
    """A new identity with the stored shards, or else with those that a new store would get."""
    if meta := stored_meta(client, settings):
        return new_identity(int(meta["shards"]), meta["spread"] == "1")
    is_cluster = isinstance(client, redis.RedisCluster)
    return new_identity(settings.shards or shards or (_CLUSTER_SHARDS if is_cluster else 1), is_cluster)


def shards_of(client: Any, settings: Settings, identity: Identity) -> list[Shard]:
    count = int(identity["shards"])
    return [Shard(client, settings, index, count, identity["spread"] == "1") for index in range(count)]


class Store:
    def __init__(self, settings: Settings, create: bool = True) -> None:
        self.settings = settings
        self.client = connect(settings)
        if not create and not stored_meta(self.client, settings):
            raise UserError(
                f"Redis at {address(settings)} has no store in the namespace {settings.namespace}"
            )
        identity = layout(self.client, settings)
        self.catalogs = []
        for shard in shards_of(self.client, settings, identity):
            self.catalogs.append(catalog := Catalog(shard, dict(identity)))
            catalog.sync()
            identity = self.catalogs[0].identity
        self.replicas = Replicas(self.catalogs[0].shard)

    @property
    def id(self) -> str:
        return self.catalogs[0].identity["id"]

    @property
    def in_force(self) -> StoreSettings:
        return self.catalogs[0].in_force

    def stored_settings(self) -> Stored:
        return merge(*(catalog.stored_settings for catalog in self.catalogs))

    def configure(self, settings: Stored) -> None:
        """Stores those of the settings whose revisions are later than the stored ones."""
        for catalog in self.catalogs:
            catalog.configure(settings)

    def catalog_of(self, experiment: str) -> Catalog:
        return self.catalogs[shard_of(experiment, len(self.catalogs))]

    def record(self, experiment: str) -> Record:
        return self.catalog_of(experiment)[experiment]

    def edit(self, experiment: str, change: Callable[[Record], Record], is_default: bool = False) -> Record:
        """`change` is called again if another process changes the record meanwhile."""
        with self._editing(experiment) as catalog:
            return catalog.edit(experiment, lambda old: change(old).with_declared_unforgotten(), is_default)

    @contextmanager
    def _editing(self, experiment: str) -> Iterator[Catalog]:
        """During an upgrade, a change starts from what old replicas were told, and reaches them at once."""
        catalog = self.catalog_of(experiment)

        def carry() -> None:
            if catalog.identity.get("beside"):
                with catalog.shard.session() as session:
                    bridge.carry(catalog, session, experiment)

        carry()
        yield catalog
        with suppress(UnavailableError):  # the change is made, and `serve` carries it later
            carry()

    def define(self, experiment: str, definition: Definition | None) -> Record:
        """Pauses, cuts and counts stay."""
        return self.edit(experiment, lambda old: replace(old, definition=definition))

    def purge(self, experiment: str) -> Record:
        """An unchanged `--experiments` file does not bring the experiment back."""

        def purged(old: Record, revision: int, cutoffs: Cutoffs) -> Record:
            return Record(applied=old.applied, purge=revision, purged_before=cutoffs)

        with self._editing(experiment) as catalog:
            record = catalog.remove(experiment, purged)
        # The purge is in force. Ingest would free its blocks too, but ingest waits while Redis is full.
        with suppress(UnavailableError):
            recount.step(catalog, experiment)
        return record

    def set_paused(self, experiment: str, arm: str, paused: bool) -> Record:
        return self.edit(experiment, lambda old: old.with_paused(arm, paused))

    def knows(self, experiment: str) -> bool:
        catalog = self.catalog_of(experiment)
        return bool(catalog[experiment].definition or experiment in catalog.names.live)

    def knows_arm(self, experiment: str, arm: str) -> bool:
        catalog = self.catalog_of(experiment)
        record = catalog[experiment]
        return arm in record.arms or arm in record.paused or arm in catalog.names.index(experiment).arms
