"""Kafka's codecs, decompressed a chunk at a time: a few kilobytes on the broker may hold gigabytes."""

import zlib
from collections.abc import Callable, Iterator

import lz4.frame
import snappy
import zstandard

from worker.schema.limits import BATCH_BYTES, SNAPPY_BLOCK_BYTES

_CHUNK_BYTES = 256 << 10
_XERIAL_MAGIC, _XERIAL_HEADER_BYTES = b"\x82SNAPPY\0", 16
# What the four libraries raise for damaged data. That of lz4 is RuntimeError.
_CODEC_ERRORS = (zlib.error, snappy.UncompressError, RuntimeError, zstandard.ZstdError)


class CorruptError(ValueError):
    """The bytes are not what Kafka's record format says."""


class TooLargeError(ValueError):
    """The message names the limit."""


def _plain(data: memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), _CHUNK_BYTES):
        yield bytes(data[start : start + _CHUNK_BYTES])


def _gzip(data: memoryview) -> Iterator[bytes]:
    rest = bytes(data)
    while rest:  # a stream may have several members
        member = zlib.decompressobj(zlib.MAX_WBITS | 16)
        while not member.eof and (chunk := member.decompress(rest, _CHUNK_BYTES)):
            yield chunk
            rest = member.unconsumed_tail
        rest = member.unused_data


def _snappy(data: memoryview) -> Iterator[bytes]:
    """Java's producer writes small blocks, each after its length. Others write one block and no more."""
    if data[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        yield from _snappy_block(data)
        return
    at = _XERIAL_HEADER_BYTES
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start])
        yield from _snappy_block(data[start:at])


def _snappy_block(block: memoryview) -> Iterator[bytes]:
    """A block can only be decompressed whole. It starts with its size, seven bits to a byte."""
    size = 0
    for number, byte in enumerate(block[:5]):
        size |= (byte & 127) << 7 * number
        if byte < 128:
            break
    if size > SNAPPY_BLOCK_BYTES:
        raise TooLargeError(f"a Snappy block holds {size} bytes; the limit is {SNAPPY_BLOCK_BYTES}")
    yield from _plain(memoryview(snappy.uncompress(bytes(block))))


def _lz4(data: memoryview) -> Iterator[bytes]:
    context = lz4.frame.create_decompression_context()
    while True:
        chunk, used, _ = lz4.frame.decompress_chunk(context, data, _CHUNK_BYTES)
        if not chunk and not used:
            return
        yield chunk
        data = data[used:]


def _zstd(data: memoryview) -> Iterator[bytes]:
    reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    while chunk := reader.read(_CHUNK_BYTES):
        yield chunk


# By the number that a batch's attributes give.
_CODECS: dict[int, Callable[[memoryview], Iterator[bytes]]] = dict(
    enumerate((_plain, _gzip, _snappy, _lz4, _zstd))
)


def decompress(codec: int, data: memoryview) -> Iterator[bytes]:
    """Raises CorruptError or TooLargeError, after the chunks that come before the fault."""
    if codec not in _CODECS:
        raise CorruptError(f"there is no codec with the number {codec}")
    size = 0
    try:
        for chunk in _CODECS[codec](data):
            if (size := size + len(chunk)) > BATCH_BYTES:
                raise TooLargeError(f"the batch is over the limit of {BATCH_BYTES} bytes once decompressed")
            yield chunk
    except _CODEC_ERRORS as error:
        raise CorruptError(f"the batch cannot be decompressed: {error.__cause__ or error}") from None
