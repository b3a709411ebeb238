"""The whole store, to and from one file: gzip around MessagePack frames, each a page of one key."""

import gzip
import time
import zlib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import msgspec

from worker.errors import UnavailableError, UserError
from worker.schema.facts import STORE, parse_key
from worker.settings import Settings
from worker.store import history, recount
from worker.store.catalog import Catalog
from worker.store.connection import connect
from worker.store.identity import as_imported, begin_journal, refuse_other_format
from worker.store.keys import FORMAT
from worker.store.lease import leased
from worker.store.migration import convert, format1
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
OWN_KINDS = (*_HASHES, *_TRANSIENT)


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
    return {name for name, record in catalog.records() if record.definition} | catalog.names.live.keys()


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
    if header.format != format1.FORMAT:
        refuse_other_format(header.format)
    *_, end = (frame for frame in frames if not isinstance(frame, _Page))  # the whole file is sound
    client = connect(settings)
    identity = as_imported(layout(client, settings, header.shards), stored_meta(client, settings))
    if (wanted := int(identity["shards"])) != header.shards:
        raise UserError(
            f"the export has --shards {header.shards} and this store {wanted}; they must be the same"
        )
    shards = shards_of(client, settings, identity)
    if any(map(_has_old_keys, shards)):
        raise UserError(
            "the store is being upgraded: wait until `serve` has deleted the keys of format 1, "
            "or use another --namespace"
        )
    if not replace and any(map(_holds_experiments, shards)):
        raise UserError(
            "the store already holds experiments: pass --replace to discard them, or use another --namespace"
        )

    for shard in shards:
        with shard.session() as session:
            _replace_meta(session, identity | {"importing": "1"}, [("UNLINK", shard.keys["lease"])])
            for key in (*_keys(session), *(shard.keys[kind] for kind in _TRANSIENT)):
                session.call("UNLINK", key)
    metas = (_convert if header.format == format1.FORMAT else _copy)(path, shards, end.metas)
    # The first shard last: it is the one that a starting worker looks at.
    for shard, meta in reversed(list(zip(shards, metas, strict=True))):
        with shard.session() as session:
            meta.pop("beside", None)  # an export has no keys of format 1
            _replace_meta(session, meta | identity, begin_journal(session, int(meta.get("folded", 0)) + 1))


def _pages_in(path: Path) -> Iterator[_Page]:
    return (frame for frame in _read(path) if isinstance(frame, _Page))


def _copy(path: Path, shards: list[Shard], metas: list[dict[str, str]]) -> list[dict[str, str]]:
    for page in _pages_in(path):
        with shards[page.shard].session() as session:
            session.pipeline(*hset_all(session.keys.prefix + page.key, page.fields))
    return metas


def _convert(path: Path, shards: list[Shard], metas: list[dict[str, str]]) -> list[dict[str, str]]:
    """An export of format 1 has a shard's definitions after its counts, so they are read first."""
    definitions: list[dict[bytes, Any]] = [{} for _ in shards]
    for page in _pages_in(path):
        if page.key == "definitions":
            definitions[page.shard] |= page.fields
    converted = [convert.new_meta(meta) for meta in metas]
    for index, pages in groupby(_pages_in(path), lambda page: page.shard):
        window = shards[index].settings.store_defaults()["attribution_window"]
        with leased(shards[index], term=convert.LEASE_SECONDS) as lease:
            fields = ((page.key, cast(convert.Fields, page.fields)) for page in pages)
            converted[index] |= convert.Converter(lease, window).convert(definitions[index], fields)
    return converted


def _has_old_keys(shard: Shard) -> bool:
    with shard.session() as session:
        return format1.has_keys(format1.read_marker(session))


def _holds_experiments(shard: Shard) -> bool:
    with shard.session() as session:
        subjects = (parse_key(key) for page in session.scan(shard.keys["facts"]) for key in page)
        return bool(session.call("HLEN", shard.keys["names"])) or any(name != STORE for name, _ in subjects)


def _replace_meta(session: Session, meta: dict[str, str], more: list[Command]) -> None:
    """At once: a worker that found it missing would make a store of its own."""
    keys = session.keys
    marker = ("HSET", keys.marker, "format", FORMAT)
    session.write_if([], [("UNLINK", keys["meta"]), *hset_all(keys["meta"], meta), marker, *more])
