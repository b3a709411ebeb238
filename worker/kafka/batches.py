"""How a consumer reads record batches. Two that brokers accept would stop kafka-python's own for good."""

from types import SimpleNamespace
from typing import Any

from kafka.consumer.fetcher import Fetcher
from kafka.record.default_records import DefaultRecordBatch


class _Lenient(bytearray):
    def __getitem__(self, at: Any) -> Any:
        part = super().__getitem__(at)
        return _Lenient(part) if isinstance(at, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class Batch(DefaultRecordBatch):  # type: ignore[misc]
    """A header's name need not be UTF-8."""

    __slots__ = ()

    def _read_msg(self) -> Any:
        try:
            return super()._read_msg()
        except UnicodeDecodeError:
            batch: Any = self
            batch._buffer = _Lenient(batch._buffer)
            return super()._read_msg()


class _Fetched(Fetcher.PartitionRecords):  # type: ignore[misc]
    def _contains_abort_marker(self, batch: Any) -> bool:
        """Compaction may leave a transaction's marker without its record."""
        return bool(batch.records_count and super()._contains_abort_marker(batch))


def read_batches_as(kind: type[Batch], consumer: Any) -> None:
    def fetched(offset: int, address: Any, batches: Any, **options: Any) -> _Fetched:
        def next_batch() -> Any:
            batch = batches.next_batch()
            if type(batch) is DefaultRecordBatch and not batch.is_control_batch:
                batch.__class__ = kind
            return batch

        return _Fetched(offset, address, SimpleNamespace(next_batch=next_batch), **options)

    consumer._fetcher.PartitionRecords = fetched
