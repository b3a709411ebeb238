"""Changing a definition in part: by a `PUT`, or by a file that was applied before."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import asdict

from worker.schema.definitions import Definition


def patched(old: Definition | None, given: dict[str, Any]) -> Definition:
    """Keeps the fields that are not given, and resets those given as None.

    Raises `msgspec.ValidationError` if the result is not a valid definition.
    """
    fields = (asdict(old) if old else {}) | given
    # An unknown field stays even if it is None, so that it is refused by name.
    known = Definition.__struct_fields__
    kept = {field: value for field, value in fields.items() if value is not None or field not in known}
    return msgspec.convert(kept, Definition)


def reapplied(current: Definition | None, before: Definition | None, now: Definition) -> Definition | None:
    """The `current` definition with only those changes that a file has had from `before` to `now`.

    Raises `msgspec.ValidationError` if they do not fit with the changes made by other means.
    """
    if before == now:
        return current
    if before is None or current is None or current == before:
        return now
    changes = {field: value for field, value in asdict(now).items() if value != getattr(before, field)}
    if "arms" in changes:
        removed, present = set(before.arms) - set(now.arms), {*before.arms, *current.arms}
        kept = [arm for arm in current.arms if arm not in removed]
        changes["arms"] = kept + [arm for arm in now.arms if arm not in present]
    return patched(current, changes)


def differences(old: Definition | None, new: Definition) -> Iterator[str]:
    """A line for each change, for people to read."""
    if old is None:
        yield from differences(Definition(new.arms), new)
        yield f"arms: {', '.join(map(str, new.arms))}"
        return
    had, has = set(old.arms), set(new.arms)
    yield from (f"+ arm {arm}" for arm in new.arms if arm not in had)
    yield from (f"- arm {arm}" for arm in old.arms if arm not in has)
    for field, value in asdict(new).items():
        if (before := getattr(old, field)) != value and (field != "arms" or had == has):
            yield f"{field}: {msgspec.json.encode(before).decode()} -> {msgspec.json.encode(value).decode()}"
