"""Commands on one connection to a shard's primary. Replies come as Redis sends them."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple

from hiredis import pack_command
from redis.exceptions import ResponseError

from worker.errors import UnavailableError
from worker.store.keys import Keys

Command = Sequence[Any]  # its name, its key, and its other arguments
Condition = tuple[str, str, str]  # a hash, a field, and what the field must hold ("" for nothing)
# The most fields in one command: Lua takes fewer than 8,000 arguments, and a read must be brief.
_FIELDS = 2000


class StaleError(UnavailableError):
    """Redis does not stand where this process thought. Nothing was written: look again."""


class Packed(NamedTuple):
    """A command that is already in Redis's wire format. It cannot go into `compare_and_write`."""

    name: str
    data: bytes


def new_token() -> str:
    return secrets.token_hex(6)


def text_hash(reply: list[bytes]) -> dict[str, str]:
    """From the reply to HGETALL."""
    return dict(zip(map(bytes.decode, reply[::2]), map(bytes.decode, reply[1::2]), strict=True))


def hset(key: str, fields: Iterable[Any], values: Iterable[Any]) -> list[Command]:
    """The commands that set these fields; none if there are none."""
    words = list(chain.from_iterable(zip(fields, values, strict=True)))
    return [("HSET", key, *words[at : at + 2 * _FIELDS]) for at in range(0, len(words), 2 * _FIELDS)]


def hset_all(key: str, values: Mapping[Any, Any]) -> list[Command]:
    return hset(key, values.keys(), values.values())


def hdel(key: str, fields: Sequence[Any]) -> list[Command]:
    return [("HDEL", key, *fields[at : at + _FIELDS]) for at in range(0, len(fields), _FIELDS)]


@cache
def _script(even_if_full: bool) -> str:
    """By its first line, a Redis that is full refuses a script before the script has written anything."""
    source = (files("worker.store") / "lua" / "compare_and_write.lua").read_text(encoding="utf-8")
    return f"#!lua{' flags=allow-oom' * even_if_full}\n{source}"


def compare_and_write(conditions: list[Condition], writes: list[Command], even_if_full: bool) -> Command:
    """One command that makes all the writes if all the conditions hold. Its reply says whether they did."""
    keys: dict[str, int] = {}
    words: list[Any] = [len(conditions)]
    for key, field, value in conditions:
        words += (keys.setdefault(key, len(keys) + 1), field, value)
    for name, key, *rest in writes:
        words += (len(rest) + 2, name, keys.setdefault(key, len(keys) + 1), *rest)
    return ("EVAL", _script(even_if_full), len(keys), *keys, *words)


class Session:
    """One connection reaches one server, so what it reads cannot come from both sides of a failover."""

    def __init__(self, connection: Any, keys: Keys) -> None:
        self._connection, self.keys = connection, keys

    def pipeline(self, *commands: Command) -> list[Any]:
        """Sends the commands together. If one fails, the connection must not be used again."""
        if commands:
            # redis-py would look at every argument in Python before it hands them to hiredis.
            packed = [each.data if type(each) is Packed else pack_command(tuple(each)) for each in commands]
            self._connection.send_packed_command([b"".join(packed)])
        replies = [self._connection.read_response() for _ in commands]
        for command, reply in zip(commands, replies, strict=True):
            if command[0] == "EXEC" and (errors := [r for r in reply or () if isinstance(r, ResponseError)]):
                raise errors[0]
        return replies

    def call(self, *command: Any) -> Any:
        return self.pipeline(command)[0]

    def read(self, kind: str) -> dict[str, str]:
        """One of the shard's small hashes."""
        return text_hash(self.call("HGETALL", self.keys[kind]))

    def hmget(self, key: str, fields: Sequence[Any], at_once: int = _FIELDS) -> list[bytes | None]:
        """`at_once` is for large values: Redis serves its other clients between two such reads."""
        pieces = (fields[at : at + at_once] for at in range(0, len(fields), at_once))
        return list(chain.from_iterable(self.call("HMGET", key, *piece) for piece in pieces))

    def scan(self, key: str, at_once: int = 250) -> Iterator[dict[bytes, bytes]]:
        """A large hash, in pages. A field may come twice."""
        cursor = None
        while cursor != b"0":
            cursor, page = self.call("HSCAN", key, cursor or 0, "COUNT", at_once)
            if page:
                yield dict(zip(page[::2], page[1::2], strict=True))

    def touch(self) -> Command:
        """The write that tells readers that there is something new."""
        return ("HSET", self.keys["meta"], "version", new_token())

    def write_if(
        self, conditions: list[Condition], writes: list[Command], even_if_full: bool = False
    ) -> bool:
        return bool(self.call(*compare_and_write(conditions, [*writes, self.touch()], even_if_full)))
