"""What makes a store the same store: its format, id and shards, in the `meta` of each shard."""

import time

from worker.errors import UnavailableError, UserError
from worker.settings import Settings
from worker.store import journal
from worker.store.keys import FORMAT
from worker.store.migration import format1
from worker.store.session import Command, Session, hset_all, new_token

Identity = dict[str, str]
# `imported` tells one import from another, and `replaces` has the ids of the stores that imports replaced.
# `beside` is the `format1.origin` of the shard that this one was made from, for as long as both stand.
_FIELDS = ("format", "id", "shards", "spread", "start", "imported", "replaces", "beside")


def new_identity(shards: int, is_spread: bool) -> Identity:
    return {"format": str(FORMAT), "id": new_token(), "shards": str(shards), "spread": str(int(is_spread))}


def refuse_other_format(found: str) -> None:
    if found != str(FORMAT):
        raise UserError(
            f"the store has format version {found}, and this release knows only {FORMAT}: "
            "upgrade bandit-worker. Nothing was changed."
        )


def refuse_other_shards(settings: Settings, stored: int) -> None:
    if settings.shards not in (None, stored):
        raise UserError(f"--shards is {settings.shards}, but the store was made with {stored}")


def refuse_unconverted(session: Session) -> None:
    if format1.needs_conversion(session):
        raise UnavailableError(
            "the store has format version 1, and has not been upgraded yet: "
            "`bandit-worker serve` does that as it starts. Nothing was changed."
        )


def adopted(mine: Identity, meta: dict[str, str]) -> Identity:
    """What Redis says, and what this process remembers where Redis says nothing."""
    if not meta:
        return mine
    refuse_other_format(meta.get("format", str(FORMAT)))
    if "importing" in meta:
        raise UnavailableError("an import is under way; if it was interrupted, run it again with --replace")
    if any(meta.get(field, mine[field]) != mine[field] for field in ("shards", "spread")):
        raise UserError(f"the store was made anew, with other shards than the {mine['shards']} that it had")
    return ({} if is_replaced(mine, meta) else mine) | {
        field: meta[field] for field in _FIELDS if field in meta
    }


def is_replaced(mine: Identity, meta: dict[str, str]) -> bool:
    """An import puts another store in this one's place: nothing of the old one is to be put back."""
    return "imported" in meta and meta["imported"] != mine.get("imported")


def as_imported(new: Identity, replaced_meta: dict[str, str]) -> Identity:
    replaces = f"{replaced_meta.get('id', '')} {replaced_meta.get('replaces', '')}".strip()
    return new | {"imported": new["id"], "replaces": replaces or new["id"]}


def begin_journal(session: Session, at_least: int = 0) -> list[Command]:
    """The writes that give a shard an empty journal, all of which is folded and published."""
    # To the millisecond: a reader would take a journal that begins as the last one did for the same.
    seconds, microseconds = map(int, session.call("TIME"))
    first = max(journal.id_at(seconds + microseconds / 1e6), at_least)
    return [
        ("UNLINK", session.keys["journal"]),
        journal.append(session.keys, journal.Entry(time.time()), first),
        ("HSET", session.keys["meta"], "folded", first, "published", first, "trim_at", 0),
    ]


def complete(session: Session, identity: Identity, meta: dict[str, str]) -> None:
    """Gives the shard the fields that it lacks, unless another process gets in first."""
    missing = {field: value for field, value in identity.items() if field not in meta}
    writes = hset_all(session.keys["meta"], missing)
    conditions = [(session.keys["meta"], field, "") for field in missing]
    if "id" in missing:
        marked = (session.call("HGET", session.keys.marker, "format") or b"").decode()
        refuse_unconverted(session)
        conditions.append((session.keys.marker, "format", marked))
        writes += begin_journal(session)
        if not marked and identity.get("beside"):  # old replicas would exit on any other format
            writes += format1.empty_shard(session.keys, identity["beside"], identity["shards"])
        elif not marked:
            writes.append(("HSET", session.keys.marker, "format", FORMAT))
    session.write_if(conditions, writes, even_if_full=True)
