"""How a store stands to the experiments topic. Redis keeps that, so that all replicas and commands agree."""

from typing import Literal, NamedTuple

import msgspec

from worker.store.store import Store

_FIELD = "experiments_topic"


class Standing(NamedTuple):
    """`kind` is one of:

    - `empty`: the store began empty and has not read the topic yet, so it may lack what operators said.
    - `original`: its facts are its own. It takes the topic if no other store has.
    - `copy`: it has seen the topic belong to another store, and does not take it even if it is made anew.
    """

    store: str
    kind: Literal["empty", "original", "copy"]
    heir_of: str = ""  # the owner whose facts it took in


def stored_standing(store: Store) -> Standing | None:
    """None if no worker has looked at the topic for this store."""
    shard = store.catalogs[0].shard
    text = shard.call("HGET", shard.keys["meta"], _FIELD)
    standing = msgspec.json.decode(text, type=Standing) if text else None
    return standing if standing and standing.store == store.id else None  # an import brings another's


def first_standing(store: Store) -> Standing:
    """A store that was imported, or that has read events, as one upgraded from format 1 has, is not empty."""
    first = store.catalogs[0]
    return Standing(
        store.id, "original" if "imported" in first.identity or first.shard.positions() else "empty"
    )


def save_standing(store: Store, standing: Standing) -> None:
    with store.catalogs[0].shard.session() as session:
        meta = session.keys["meta"]
        write = ("HSET", meta, _FIELD, msgspec.json.encode(standing))
        session.write_if([(meta, "id", standing.store)], [write], even_if_full=True)
