"""The fixed limits, and the rule for names. The settable caps are in the settings."""

from typing import Annotated

from msgspec import Meta

NAME_BYTES = 256
ARMS_PER_REQUEST = 1_000
ARMS_PER_EXPERIMENT = 10_000
REQUESTS_PER_CALL = 10_000
BODY_BYTES = 1 << 20
# The limits on records and batches hold for their bytes once decompressed.
RECORD_BYTES = 16 << 20  # of a record's value
KEY_AND_HEADER_BYTES = 1 << 20
BATCH_BYTES = 1 << 30
SNAPPY_BLOCK_BYTES = 32 << 20
EVENTS_PER_RECORD = 100_000
EVENT_COUNT = 10**12
REWARD_SIZE = 1e12
DEAD_LETTER_BYTES = 64 << 10

# Of one HTTP connection.
HEADER_BYTES = 64 << 10
HEADERS = 100
REQUEST_SECONDS = 30
PIPELINED_REQUESTS = 128
# Of one HTTP process.
CONNECTIONS = 10_000
HELD_BYTES = 64 << 20
QUEUED_BYTES = 32 << 20

# A name written as a JSON integer equals its decimal string.
Name = Annotated[str, Meta(min_length=1, max_length=NAME_BYTES)] | int
# Where a name is optional, an empty one is none.
OptionalName = Annotated[str, Meta(max_length=NAME_BYTES)] | int | None


class LimitError(ValueError):
    """The message names the limit."""


def checked_name(name: str | int, field: str) -> str:
    """The name as text. The types above count characters; the limit is in bytes."""
    text = str(name)
    if not 0 < len(text.encode()) <= NAME_BYTES:
        raise LimitError(f"`{field}` has {len(text.encode())} bytes; the limit is 1 to {NAME_BYTES} bytes")
    return text


def optional_name(name: str | int | None, field: str) -> str:
    return "" if name is None or name == "" else checked_name(name, field)
