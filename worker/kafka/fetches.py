"""From a fetch to what a poll returns. This replaces a part of kafka-python's fetcher.

The library's own decompresses each batch whole, puts no bound on the bytes of a poll, and stops for good at
a batch that it cannot read.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from kafka.consumer.fetcher import Fetcher

from worker.kafka.batches import RawBatch, Record

_POLL_BYTES = 1 << 20  # decompressed. A poll of records ends with the one that passes this.


class _Fetched(Fetcher.PartitionRecords):  # type: ignore[misc]
    """One partition's share of a fetch."""

    next_fetch_offset: int

    def __init__(self, raw: bool, suspects: dict[Any, int], *fetch: Any, **options: Any) -> None:
        self._raw, self._suspects = raw, suspects
        self.opened_bytes = 0
        super().__init__(*fetch, **options)

    def take(self, n: int | None = None) -> list[RawBatch | Record]:
        taken, most = [], self.opened_bytes + _POLL_BYTES
        for each in islice(self.record_iterator, n):
            taken.append(each)
            if self.opened_bytes >= most:
                break
        return taken

    def _unpack_records(self, address: Any, batches: Any, *_: Any) -> Iterator[RawBatch | Record]:
        for batch in batches:
            is_legacy = batch.magic < 2  # then its one offset is that of its last record
            last = batch.base_offset if is_legacy else batch.last_offset
            is_intact = batch.validate_crc()
            if not is_intact and self._suspects.get(address) != last:
                self._suspects[address] = last
                break  # it may have been damaged on its way here, so it is fetched once more
            self.bytes_read += batch.size_in_bytes
            if is_legacy or self._is_committed_data(batch):
                raw = RawBatch(address.topic, address.partition, last, self.fetch_offset, is_intact, batch)
                for each in [raw] if self._raw else raw.records():
                    self.next_fetch_offset = max(each.offset + 1, self.next_fetch_offset)
                    self.opened_bytes += each.size if isinstance(each, Record) else 0
                    yield each
            self.next_fetch_offset = max(last + 1, self.next_fetch_offset)
        self.drain()

    def _is_committed_data(self, batch: Any) -> bool:
        self.leader_epoch = batch.leader_epoch
        if not batch.has_producer_id():
            return not batch.is_control_batch
        self._consume_aborted_transactions_up_to(batch.last_offset)
        if not batch.is_control_batch:
            return not self._is_batch_aborted(batch)
        try:
            # Compaction may leave a transaction's marker without its record.
            has_ended = batch.records_count > 0 and self._contains_abort_marker(batch)
        except Exception:  # a damaged marker can fail in any of the codecs and parsers
            has_ended = True  # whichever marker it was, it ended the transaction
        if has_ended:
            self.aborted_producer_ids.discard(batch.producer_id)
        return False


def take_over_fetches(consumer: Any, raw: bool) -> None:
    fetcher = consumer._fetcher
    append, polled_bytes = fetcher._append, 0

    def append_within_bound(polled: Any, fetched: _Fetched, wanted: int, update_offsets: bool) -> int:
        """The poll ends when it is told that it has all the records that it wanted."""
        nonlocal polled_bytes
        before = fetched.opened_bytes - (polled_bytes if polled else 0)
        taken: int = append(polled, fetched, wanted, update_offsets)
        polled_bytes = fetched.opened_bytes - before
        return wanted if polled_bytes >= _POLL_BYTES else taken

    fetcher.PartitionRecords, fetcher._append = partial(_Fetched, raw, {}), append_within_bound
