"""Puts each Lua script together from the files in `lua/`."""

import hashlib
import re
from functools import cache
from importlib.resources import files

from worker.store.keys import EXPERIMENT_KEYS, SHARD_KEYS

FORMAT = 1


def _table(names: tuple[str, ...]) -> str:
    return "{" + ", ".join(map(repr, names)) + "}"


_CONSTANTS = f"""\
local FORMAT = '{FORMAT}'
local SHARD_KEYS, EXPERIMENT_KEYS = {_table(SHARD_KEYS)}, {_table(EXPERIMENT_KEYS)}
"""


def _source(name: str) -> str:
    text = (files("worker.store") / "lua" / f"{name}.lua").read_text(encoding="utf-8")
    return re.sub(r"^--#include (\w+)$", lambda line: _source(f"lib/{line[1]}"), text, flags=re.MULTILINE)


@cache
def script(name: str) -> tuple[str, str]:
    """The script's SHA-1 and source. Its first line has the flags by which Redis refuses it up front."""
    flags, _, body = _source(name).partition("\n")
    source = f"{flags}\n{_CONSTANTS}{body}"
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source
