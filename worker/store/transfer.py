"""The whole store, to and from one file: gzip around MessagePack frames, each a page of one key."""

import gzip
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from worker.errors import UnavailableError, UserError
from worker.schema.facts import STORE, parse_key
from worker.settings import Settings
from worker.store import history, recount
from worker.store.catalog import Catalog
from worker.store.connection import connect
from worker.store.identity import as_imported, begin_journal, refuse_other_format
from worker.store.keys import FORMAT
from worker.store.names import decode_page
from worker.store.session import Command, Session, StaleError, hset_all
from worker.store.shard import Shard
from worker.store.store import Store, layout, shards_of, stored_meta

_MAGIC = b"bandit-worker export\n"
_LEASE_SECONDS = 15  # how long an export that has died goes on holding ingest
# With the history's periods and the documented hashes, these are all that a store is. The journal is folded
# into them first, and the other keys belong to running processes.
_HASHES = ("counters", "offsets", "refused", "joins", "migrated", "counts", "facts", "periods", "names")
_TRANSIENT = ("journal", "facts-log", "names-log", "flushes")


class _Header(msgspec.Struct, tag=True):
    format: str
    shards: int


class _Page(msgspec.Struct, tag=True):
    shard: int
    key: str  # without the namespace and the shard
    fields: dict[bytes, bytes | float]


class _End(msgspec.Struct, tag=True):
    metas: list[dict[str, str]]


_decode = msgspec.msgpack.Decoder(_Header | _Page | _End).decode


def _keys(session: Session) -> list[str]:
    """The keys by which others are found come last."""
    keys, pages = session.keys, session.scan(session.keys["names"])
    experiments = {decode_page(value).experiment for page in pages for value in page.values()}
    return [
        *(key for name in experiments for key in keys.by_arm(name)),
        *(keys[str(kind)] for kind in (*history.periods(session), *_HASHES)),
    ]


def _frames(store: Store) -> Iterator[_Header | _Page | _End]:
    """Shard by shard: each has offsets of its own, so they need not be of the same moment."""
    yield _Header(str(FORMAT), len(store.catalogs))
    metas: list[dict[str, str]] = []
    try:
        for catalog in store.catalogs:
            yield from _pages(catalog, metas)
    except StaleError:
        raise UnavailableError(
            "the store changed during the export, which was too slow or met a change; try again"
        ) from None
    yield _End(metas)


def _pages(catalog: Catalog, metas: list[dict[str, str]]) -> Iterator[_Page]:
    """The lease keeps ingest waiting. Only operators' changes need none."""
    with catalog.leased(term=_LEASE_SECONDS, even_if_full=True) as lease:
        recount.fold_all(catalog, lease)
        metas.append(lease.meta)
        renewed_at = time.monotonic()
        for key in _keys(lease.session):
            for page in lease.session.scan(key):
                yield _Page(catalog.shard.index, key.removeprefix(lease.keys.prefix), dict(page.items()))
                if time.monotonic() - renewed_at > 1:
                    lease.commit()
                    renewed_at = time.monotonic()
        lease.commit()
        if lease.meta.get("facts") != metas[-1].get("facts"):
            raise StaleError("an experiment was changed")


def export_store(settings: Settings, path: Path) -> int:
    """Returns how many experiments it wrote. The file appears whole or not at all."""
    store, partial = Store(settings, create=False), path.with_name(f".{path.name}.partial")
    try:
        with gzip.open(partial, "wb", compresslevel=1) as file:
            file.write(_MAGIC)
            for frame in _frames(store):
                packed = msgspec.msgpack.encode(frame)
                file.write(len(packed).to_bytes(4, "big") + packed)
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
    return sum(len(_experiments(catalog)) for catalog in store.catalogs)


def _experiments(catalog: Catalog) -> set[str]:
    return {name for name, record in catalog.records.items() if record.definition} | catalog.names.live.keys()


def _read(path: Path) -> Iterator[Any]:
    frame = None
    try:
        with gzip.open(path) as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise ValueError("it has another beginning")
            while size := file.read(4):
                yield (frame := _decode(file.read(int.from_bytes(size, "big"))))
        if not isinstance(frame, _End):
            raise ValueError("it ends too soon")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is not a whole export ({error}). Nothing was changed.") from None


def import_store(settings: Settings, path: Path, replace: bool) -> None:
    """Running workers go on selecting from their last snapshot, and then take up the imported store."""
    frames = _read(path)
    header = next(frames)
    refuse_other_format(header.format)
    *_, end = (frame for frame in frames if not isinstance(frame, _Page))  # the whole file is sound
    client = connect(settings)
    identity = as_imported(layout(client, settings, header.shards), stored_meta(client, settings))
    if (wanted := int(identity["shards"])) != header.shards:
        raise UserError(
            f"the export has --shards {header.shards} and this store {wanted}; they must be the same"
        )
    shards = shards_of(client, settings, identity)
    if not replace and any(map(_holds_experiments, shards)):
        raise UserError(
            "the store already holds experiments: pass --replace to discard them, or use another --namespace"
        )

    for shard in shards:
        with shard.session() as session:
            _replace_meta(session, identity | {"importing": "1"}, [("UNLINK", shard.keys["lease"])])
            for key in (*_keys(session), *(shard.keys[kind] for kind in _TRANSIENT)):
                session.call("UNLINK", key)
    for page in _read(path):
        if isinstance(page, _Page):
            with shards[page.shard].session() as session:
                session.pipeline(*hset_all(session.keys.prefix + page.key, page.fields))
    # The first shard last: it is the one that a starting worker looks at.
    for shard, meta in reversed(list(zip(shards, end.metas, strict=True))):
        with shard.session() as session:
            _replace_meta(session, meta | identity, begin_journal(session, int(meta["folded"]) + 1))


def _holds_experiments(shard: Shard) -> bool:
    with shard.session() as session:
        subjects = (parse_key(key) for page in session.scan(shard.keys["facts"]) for key in page)
        return bool(session.call("HLEN", shard.keys["names"])) or any(name != STORE for name, _ in subjects)


def _replace_meta(session: Session, meta: dict[str, str], more: list[Command]) -> None:
    """At once: a worker that found it missing would make a store of its own."""
    keys = session.keys
    marker = ("HSET", keys.marker, "format", FORMAT)
    session.write_if([], [("UNLINK", keys["meta"]), *hset_all(keys["meta"], meta), marker, *more])
