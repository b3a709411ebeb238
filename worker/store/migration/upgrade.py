"""Converting a live store. Each shard is converted under its lease, and anew if that was interrupted."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import structlog
from xxhash import xxh3_64_hexdigest

from worker.errors import UnavailableError, UserError
from worker.settings import Settings
from worker.store import history
from worker.store.connection import reaching, refuse_eviction
from worker.store.identity import Identity, begin_journal, new_identity, refuse_other_shards
from worker.store.lease import BusyError, Lease, leased
from worker.store.migration import format1, requirements
from worker.store.migration.convert import COPIED, LEASE_SECONDS, Converter, Fields, new_meta
from worker.store.session import Session, StaleError, hset_all
from worker.store.shard import Shard
from worker.store.transfer import OWN_KINDS

log = structlog.get_logger()
_FIELDS_AT_ONCE = 500


def planned(client: Any, settings: Settings) -> tuple[Identity, list[Shard]]:
    """The identity of the upgraded store, and the shards that are still to be converted."""
    with reaching(settings):
        refuse_eviction(client)
    with Shard(client, settings, 0, 1).session() as session:
        marker, meta = format1.read_marker(session), session.read("meta")
        if format1.needs_conversion(session):
            # Every replica arrives at the same id. It is not the old one, so ingest gets a group of its own.
            new_id = xxh3_64_hexdigest(marker["id"].encode())[:12]
            identity = new_identity(int(marker["shards"]), is_spread=False) | {"id": new_id}
        elif marker.get("format") == format1.FORMAT or "beside" in meta:
            identity = {field: meta[field] for field in new_identity(1, False)}
        else:
            return {}, []
    count = int(identity["shards"])
    refuse_other_shards(settings, count)
    shards = [Shard(client, settings, index, count, identity["spread"] == "1") for index in range(count)]
    return identity, unconverted(shards)


def unconverted(shards: list[Shard]) -> list[Shard]:
    def is_due(shard: Shard) -> bool:
        with shard.session() as session:
            return format1.needs_conversion(session)

    return list(filter(is_due, shards))


def upgrade(client: Any, identity: Identity, shards: list[Shard], beat: Callable[[], None]) -> None:
    """Returns once this process or another has converted the shards. `beat` is called every few seconds."""
    if faults := list(requirements.unmet(client, shards)):
        raise UserError(f"{'; '.join(faults)}. The store is still of format 1, and nothing was changed.")
    log.info("Upgrading the store from format 1", shards=len(shards))
    began = time.monotonic()
    for shard in reversed(shards):  # the first shard last: it is the one that commands look at
        while unconverted([shard]):
            beat()
            with suppress(BusyError), leased(shard, patience=1, term=LEASE_SECONDS) as lease:
                if format1.needs_conversion(lease.session):
                    _convert(shard, lease, identity, beat)
    log.info("Upgraded the store", seconds=round(time.monotonic() - began, 1))


def _convert(shard: Shard, lease: Lease, identity: Identity, beat: Callable[[], None]) -> None:
    session, keys = lease.session, lease.keys
    if "importing" in format1.read_marker(session):
        raise UnavailableError("release 0.1.0 is importing; if that was interrupted, run it again")
    carried = format1.key(keys, "carried")
    leftovers = [carried, *(keys[str(kind)] for kind in ("meta", *history.periods(session), *OWN_KINDS))]
    lease.writes += [*hset_all(keys.marker, format1.HOLD), *(("UNLINK", key) for key in leftovers)]
    lease.commit()

    marker, definitions = format1.read_marker(session), Fields()
    # Operators may go on changing these. The bridge then carries over what differs from this copy.
    for page in session.scan(format1.key(keys, "definitions")):
        definitions |= page
        lease.writes += hset_all(carried, page)
        lease.commit()
    window = shard.settings.store_defaults()["attribution_window"]
    converter = Converter(lease, window, beat)
    if format1.is_rebuilt(marker, identity.get("beside", "")):
        # Old replicas may have counted without the latest that operators said. Ingest counts it all anew.
        for name in format1.experiments(session):
            lease.writes += [("UNLINK", key) for key in format1.by_arm(keys, name)]
            lease.commit()
        meta = converter.convert(definitions, ())
    else:
        meta = new_meta(marker) | converter.convert(definitions, _pages(session))
    if not format1.is_held(now := format1.read_marker(session)) or now["born"] != marker["born"]:
        raise StaleError("release 0.1.0 has imported another store during the upgrade")
    lease.writes += hset_all(keys["meta"], meta | identity | {"beside": format1.origin(marker)})
    lease.writes += begin_journal(session)
    lease.commit()


def _pages(session: Session) -> Iterator[tuple[str, Fields]]:
    of_experiments = (f"{kind}:{name}" for name in format1.experiments(session) for kind in ("rows", "hours"))
    for key in (*of_experiments, *COPIED, "joins"):
        for page in session.scan(format1.key(session.keys, key), _FIELDS_AT_ONCE):
            yield key, page
