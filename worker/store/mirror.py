"""A Redis hash that every process keeps a copy of. Keeping up costs what has changed, not what is stored.

Each change has a revision, which stands in the shard's `meta`, and an entry in a short stream that says
which fields it changed and which revision came before. A reader that cannot follow that chain from its own
revision has been away too long, or Redis has lost writes. It then reads the whole hash.
"""

import secrets
import time
from typing import NamedTuple

import msgspec

from worker.store.session import Command, Session, hdel, hset_all

_LOG_LENGTH = 200
_FIELDS_AT_ONCE = 250
_LONGEST_STEP = 1 << 24
_decode = msgspec.msgpack.Decoder(tuple[str, list[bytes]]).decode


class Changes(NamedTuple):
    values: dict[bytes, bytes]  # empty for a field that was deleted
    is_whole: bool  # every other field is gone


class Mirror:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.revision: str | None = None  # "" while Redis has had no change; None if nothing is known

    def pull(self, session: Session) -> Changes:
        """What has changed since the last pull."""
        key, revision, values, is_whole = session.keys[self.kind], self.revision, {}, False
        while (stored := self._stored_revision(session)) != revision:
            if (fields := self._changed(session, revision, stored)) is None:
                values, is_whole = {f: value for page in session.scan(key) for f, value in page.items()}, True
            else:
                found = session.hmget(key, fields, _FIELDS_AT_ONCE)
                values |= {field: value or b"" for field, value in zip(fields, found, strict=True)}
            revision = stored
        self.revision = revision
        return Changes(values, is_whole)

    def writes(self, session: Session, values: dict[bytes, bytes]) -> tuple[str, list[Command]]:
        """The next revision, and the writes that make it. They hold only while Redis is at this one."""
        # Revisions follow the clock, so that none comes twice after Redis has lost the newest.
        # Where another process's clock has put them ahead of this one, a random step does the same.
        last, now = int(self.revision or 0), time.time_ns() // 1000
        revision = str(now if now > last else last + 1 + secrets.randbelow(_LONGEST_STEP))
        key, entry = session.keys[self.kind], msgspec.msgpack.encode((self.revision, list(values)))
        return revision, [
            *hset_all(key, {field: value for field, value in values.items() if value}),
            *hdel(key, [field for field, value in values.items() if not value]),
            ("XADD", f"{key}-log", "MAXLEN", _LOG_LENGTH, revision, "change", entry),
            ("HSET", session.keys["meta"], self.kind, revision),
        ]

    def _stored_revision(self, session: Session) -> str:
        return str((session.call("HGET", session.keys["meta"], self.kind) or b"").decode())

    def _changed(self, session: Session, revision: str | None, stored: str) -> list[bytes] | None:
        """The fields that changed between two revisions; None if the log cannot tell."""
        if revision is None or not stored:
            return None
        fields: dict[bytes, None] = {}
        log = f"{session.keys[self.kind]}-log"
        for entry_id, (_, entry) in session.call("XRANGE", log, int(revision or 0) + 1, stored):
            before, changed = _decode(entry)
            if before != revision:
                return None
            revision = entry_id.decode().partition("-")[0]
            fields |= dict.fromkeys(changed)
        return list(fields) if revision == stored else None
