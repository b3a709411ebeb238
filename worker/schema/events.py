"""Where an event keeps each field. Unmapped events are the mapping in which each field has its own name."""

from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from worker.errors import UserError
from worker.schema import limits
from worker.schema.documents import read_toml

_TYPES: dict[str, Any] = {
    "experiment": limits.OptionalName,
    "decision_id": limits.Name | None,
    "arm": limits.OptionalName,
    "segment": limits.OptionalName,
    "group": str | int | None,
    "event_count": Annotated[int, Meta(ge=0, le=limits.EVENT_COUNT)] | None,
    "reward": float | bool | None,
    "type": str | int | None,
}


class Constant(Struct, forbid_unknown_fields=True):
    constant: str | int | float | bool


Source = Annotated[str, Meta(pattern=r"^[^.]+(\.[^.]+)*$")] | Constant


class ImpressionFields(Struct, forbid_unknown_fields=True):
    types: list[str | int] = []
    experiment: Source = "experiment"
    decision_id: Source = "decision_id"
    arm: Source = "arm"
    segment: Source = "segment"
    group: Source = "group"
    event_count: Source = "event_count"

    def sources(self) -> dict[str, Source]:
        return {field: source for field, source in msgspec.structs.asdict(self).items() if field != "types"}


class RewardFields(ImpressionFields):
    reward: Source = "reward"


class Mapping(Struct, forbid_unknown_fields=True):
    type: str = "type"
    impressions: ImpressionFields = msgspec.field(default_factory=ImpressionFields)
    rewards: RewardFields = msgspec.field(default_factory=RewardFields)

    def __post_init__(self) -> None:
        if shared := {*map(type_word, self.impressions.types)} & {*map(type_word, self.rewards.types)}:
            raise ValueError(f"`types` makes {shared.pop()!r} both an impression and a reward")
        for fields in (self.impressions, self.rewards):
            Shape(fields.sources())


def type_word(word: str | int) -> str:
    return str(word).strip().lower()


def read_mapping(path: Path | None) -> Mapping:
    try:
        return msgspec.convert(read_toml(path) if path else {}, Mapping)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


class Shape:
    """A struct generated for one set of paths, so that mapped events are decoded in C like the others."""

    def __init__(self, sources: dict[str, Source]) -> None:
        self.sources = sources
        tree: dict[str, Any] = {}
        constants, self._attributes = {}, {}
        for field, source in sources.items():
            if isinstance(source, Constant):
                try:
                    constants[field] = msgspec.convert(source.constant, _TYPES[field], strict=False)
                except ValueError as error:
                    raise ValueError(f"the constant of `{field}`: {error}") from None
                self._attributes[field] = field
            else:
                self._attributes[field] = _plant(tree, source, field)
        struct = _struct(tree, constants)
        self.decode: Callable[[bytes], Any] = msgspec.json.Decoder(struct, strict=False).decode
        self.blank = struct()

    def getter(self, *fields: str) -> Callable[[Any], Any]:
        return attrgetter(*(self._attributes[field] for field in fields))


def _attribute(key: str) -> str:
    return "_" + key.encode().hex()


def _plant(tree: dict[str, Any], path: str, field: str) -> str:
    """Adds a path to a tree whose leaves are fields; returns the attributes that lead to it."""
    *branches, leaf = keys = path.split(".")
    node: Any = tree
    for key in branches:
        node = node.setdefault(key, {}) if isinstance(node, dict) else node
    if not isinstance(node, dict) or isinstance(node.setdefault(leaf, field), dict):
        raise ValueError(
            f"the path {path!r} of `{field}` and another path use one key as value and as object"
        )
    return ".".join(map(_attribute, keys))


def _struct(tree: dict[str, Any], constants: dict[str, Any]) -> Any:
    """Keys that are all small numbers are places in an array."""
    is_array = bool(tree) and all(key.isdecimal() and str(int(key) % 1000) == key for key in tree)
    keys = [str(place) for place in range(max(map(int, tree)) + 1)] if is_array else list(tree)
    fields, blanks = [], {}
    for key in keys:
        below = tree.get(key)
        if isinstance(below, dict):
            kind = _struct(below, {})
            blanks[_attribute(key)] = kind()
        elif below:
            kind = _TYPES[below]
        # A place that no path names stays raw bytes: decoding it could take forty times its size.
        fields.append(
            (_attribute(key), kind | None if below else msgspec.Raw, msgspec.field(default=None, name=key))
        )

    def fill_absent_objects(self: Any) -> None:
        for attribute, blank in blanks.items():
            if getattr(self, attribute) is None:
                setattr(self, attribute, blank)

    namespace = constants | ({"__post_init__": fill_absent_objects} if blanks else {})
    return msgspec.defstruct("Event", fields, namespace=namespace, array_like=is_array, gc=False)
