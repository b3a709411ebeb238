"""The whole store, to and from one file: gzip around MessagePack frames, each a page of one key."""

import gzip
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from worker.errors import UnavailableError, UserError
from worker.settings import Settings
from worker.store.catalog import new_token, refuse_other_format
from worker.store.connection import connect
from worker.store.keys import SHARD_KEYS
from worker.store.shard import Shard
from worker.store.store import Store, stored_shards

_MAGIC = b"bandit-worker export\n"
_LEASE_SECONDS = 15  # how long an export that has died goes on holding ingest
_SORTED_SETS = ("changed", "due", "changes")
# What serving processes have flushed belongs to those processes, not to the counts.
_LEFT_OUT = ("meta", "writers", "flushes")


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


def _keys(shard: Shard) -> Iterator[str]:
    """The experiments' keys, and then those by which they are found."""
    for name in {name for page in shard.scan(shard.keys["changed"], "zscan") for name in page}:
        yield from shard.keys.of_experiment(name.decode()).values()
    yield from (shard.keys[kind] for kind in SHARD_KEYS if kind not in _LEFT_OUT)


def _is_sorted_set(key: str) -> bool:
    return key.partition(":")[0] in _SORTED_SETS


def _frames(store: Store) -> Iterator[_Header | _Page | _End]:
    """Shard by shard: each has offsets of its own, so they need not be of the same moment."""
    yield _Header(store.catalogs[0].identity["format"], len(store.catalogs))
    metas = []
    for shard in (catalog.shard for catalog in store.catalogs):
        holder = new_token()

        def hold(seconds: int, shard: Shard = shard, holder: str = holder) -> bytes:
            version: bytes = shard.run("hold", {"holder": holder, "seconds": seconds})
            return version

        version, held_at = hold(_LEASE_SECONDS), time.monotonic()
        try:
            metas.append(shard.read("meta"))
            for key in _keys(shard):
                short = key.removeprefix(shard.keys.prefix)
                for page in shard.scan(key, "zscan" if _is_sorted_set(short) else "hscan"):
                    yield _Page(shard.index, short, page)
                    if time.monotonic() - held_at > 1:
                        hold(_LEASE_SECONDS)
                        held_at = time.monotonic()
        finally:
            is_unchanged = hold(0) == version
        if not is_unchanged:
            raise UnavailableError(
                "the store changed during the export, which was too slow or met a change; try again"
            )
    yield _End(metas)


def export_store(settings: Settings, path: Path) -> int:
    """Returns how many experiments it wrote. The file appears whole or not at all."""
    store, partial = Store(settings, create=False), path.with_name(f".{path.name}.partial")
    experiments: set[bytes] = set()
    try:
        with gzip.open(partial, "wb", compresslevel=1) as file:
            file.write(_MAGIC)
            for frame in _frames(store):
                packed = msgspec.msgpack.encode(frame)
                file.write(len(packed).to_bytes(4, "big") + packed)
                if isinstance(frame, _Page) and frame.key in ("changed", "definitions"):
                    experiments.update(frame.fields)
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
    return len(experiments)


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
    present = stored_shards(client, settings)
    if (wanted := present or settings.shards or header.shards) != header.shards:
        raise UserError(
            f"the export has --shards {header.shards} and this store {wanted}; they must be the same"
        )
    shards = [Shard(client, settings, index, header.shards) for index in range(header.shards)]
    if not replace and any(
        shard.call("exists", shard.keys["changed"], shard.keys["definitions"]) for shard in shards
    ):
        raise UserError(
            "the store already holds experiments: pass --replace to discard them, or use another --namespace"
        )

    identity = {"format": header.format, "shards": header.shards, "id": new_token(), "imported": 1}
    for shard in shards:
        shard.run("replace_meta", {"meta": identity | {"importing": 1, "hold": 2**40, "config": new_token()}})
        for key in list(_keys(shard)):
            shard.call("unlink", key)
    for page in _read(path):
        if isinstance(page, _Page):
            shard = shards[page.shard]
            shard.call(
                "zadd" if _is_sorted_set(page.key) else "hset", shard.keys[page.key], mapping=page.fields
            )
    # The first shard last: it is the one that a starting worker looks at.
    for shard, meta in reversed(list(zip(shards, end.metas, strict=True))):
        fresh = identity | {"born": new_token(), "config": new_token(), "hold": 0}
        shard.run("replace_meta", {"meta": meta | fresh})
