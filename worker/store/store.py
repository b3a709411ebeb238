"""Opening the store, and what an operator may change in it."""

from collections.abc import Callable
from typing import Any

import redis
from msgspec.structs import replace

from worker.errors import UserError
from worker.schema.definitions import Definition, Record
from worker.schema.store_settings import Stored, StoreSettings, merge
from worker.settings import Settings
from worker.store.catalog import Catalog, new_token, refuse_other_format
from worker.store.connection import address, connect, reaching, refuse_eviction
from worker.store.keys import shard_of
from worker.store.replicas import Replicas
from worker.store.scripts import FORMAT
from worker.store.shard import Shard

_CLUSTER_SHARDS = 16


def stored_shards(client: Any, settings: Settings) -> int | None:
    """How many shards the store has; None if there is no store yet. Refuses one that is unsafe to use."""
    with reaching(settings):
        refuse_eviction(client)
    meta = Shard(client, settings, 0, 1).read("meta")
    if not meta:
        return None
    refuse_other_format(meta.get("format", "none"))
    if settings.shards not in (None, int(meta["shards"])):
        raise UserError(f"--shards is {settings.shards}, but the store was made with {meta['shards']}")
    return int(meta["shards"])


class Store:
    def __init__(self, settings: Settings, create: bool = True) -> None:
        self.settings = settings
        self.client = connect(settings)
        shards = stored_shards(self.client, settings)
        if not shards and not create:
            raise UserError(
                f"Redis at {address(settings)} has no store in the namespace {settings.namespace}"
            )
        is_cluster = isinstance(self.client, redis.RedisCluster)
        shards = shards or settings.shards or (_CLUSTER_SHARDS if is_cluster else 1)
        identity = {"format": str(FORMAT), "id": new_token(), "shards": str(shards)}
        self.catalogs = []
        for index in range(shards):
            self.catalogs.append(
                catalog := Catalog(Shard(self.client, settings, index, shards), dict(identity))
            )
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

    def edit(self, experiment: str, change: Callable[[Record], Record]) -> Record:
        """`change` is called again if another process changes the record meanwhile."""
        return self.catalog_of(experiment).edit(experiment, change)

    def define(self, experiment: str, definition: Definition | None) -> Record:
        """Pauses, cuts and counts stay."""
        return self.edit(experiment, lambda old: replace(old, definition=definition))

    def purge(self, experiment: str) -> Record:
        """An unchanged `--experiments` file does not bring the experiment back."""
        return self.catalog_of(experiment).edit(
            experiment, lambda old: Record(applied=old.applied), purge=True
        )

    def set_paused(self, experiment: str, arm: str, paused: bool) -> Record:
        return self.edit(experiment, lambda old: old.with_paused(arm, paused))

    def knows(self, experiment: str) -> bool:
        catalog = self.catalog_of(experiment)
        cells = catalog.shard.keys.of_experiment(experiment)["cells"]
        return bool(catalog[experiment].definition or catalog.shard.call("exists", cells))

    def knows_arm(self, experiment: str, arm: str) -> bool:
        catalog = self.catalog_of(experiment)
        record, cells = catalog[experiment], catalog.shard.keys.of_experiment(experiment)["cells"]
        return (
            arm in record.arms or arm in record.paused or bool(catalog.shard.call("hget", cells, f"a{arm}"))
        )
