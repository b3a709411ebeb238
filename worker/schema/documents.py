"""Reading JSON and TOML as people and programs really write them."""

import codecs
import json
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from worker.errors import UserError

# What msgspec raises for bytes that are not the JSON asked for.
JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_elements = msgspec.json.Decoder(list[msgspec.Raw]).decode
_separator = re.compile(r"\s*([,\]])\s*")


def strip(document: bytes) -> bytes:
    """Only JSON's own white space, so that a document is as valid stripped as not."""
    return document.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n")


def split_array(array: bytes) -> list[Any]:
    """The bytes of each element of a JSON array. Raises ValueError if they cannot be told apart."""
    try:
        return _elements(array)
    except JSON_ERRORS:
        # Python's own encoder writes NaN and Infinity. They spoil their element, not its neighbours.
        text, elements = array.decode("latin-1"), []
        scan, start = json.JSONDecoder().raw_decode, len(text) - len(text[1:].lstrip())
    try:
        while separator := _separator.match(text, end := scan(text, start)[1]):
            elements.append(array[start:end])
            start = separator.end()
            if separator[1] == "]":
                if start == len(text):
                    return elements
                break
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None
    raise ValueError(f"JSON is malformed after byte {end}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8, as TOML must be: save it again as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"{path}: {error}") from None
