"""The topic door: requests in on one topic, decisions out on another, each answered at least once."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from kafka.errors import MessageSizeTooLargeError
from xxhash import xxh3_128_hexdigest

from worker import kafka
from worker.kafka import RebuildError
from worker.schema.limits import BODY_BYTES, REQUESTS_PER_CALL
from worker.schema.requests import Failure, RefusalError, RequestReader, TopicRequest, count_selections
from worker.schema.timestamps import UNDATED, record_times
from worker.serving.lifetime import first_snapshot, run_loop, until_stopped
from worker.serving.selector import Reply, Selector
from worker.settings import Settings
from worker.telemetry.board import Slot

_OLDEST_SECONDS = 60
_CHECK_SECONDS = 2.0
_PATIENCE_SECONDS = 0.05  # with Redis, before answering from the last snapshot
_read = RequestReader(TopicRequest).read
_encode = msgspec.json.Encoder().encode
_TOO_LARGE = RefusalError(
    "too_large", "Kafka refuses an answer this large: send fewer requests, or smaller headers, in a record"
).failure
Requests = list[TopicRequest | Failure]


class _Call(NamedTuple):
    """A record and what it asks."""

    record: Any
    requests: Requests
    is_array: bool


def run(settings: Settings, slot: Slot, stop: threading.Event) -> None:
    async def serve() -> None:
        if not (snapshot := await first_snapshot(settings, slot, stop)):
            return
        selector, loop, known = Selector(snapshot), asyncio.get_running_loop(), 0.0

        async def answer(requests: Requests) -> list[Reply]:
            nonlocal known
            changes = slot.board.total("changes")
            stale = [shard for shard in snapshot.shards if changes != known or shard.is_overdue]
            known = changes
            await snapshot.freshen(stale, _PATIENCE_SECONDS)
            replies: list[Reply] = []
            while len(replies) < len(requests):
                replies += selector.answer_slice(requests[len(replies) :])
                await asyncio.sleep(0)  # the snapshot is kept fresh meanwhile
            return replies

        def session() -> None:
            _respond(
                settings,
                slot,
                stop,
                lambda some: asyncio.run_coroutine_threadsafe(answer(some), loop).result(),
            )

        responding = asyncio.to_thread(kafka.keep_running, session, stop, slot, ("responder_blocked", 1))
        await asyncio.gather(responding, until_stopped(snapshot, stop, is_eager=False))
        await snapshot.freshen()  # flushes the last selections

    run_loop(serve())


def _respond(
    settings: Settings, slot: Slot, stop: threading.Event, answer: Callable[[Requests], list[Reply]]
) -> None:
    slot.beat()
    names = requests_topic, decisions_topic = settings.topic("requests"), settings.topic("decisions")
    with ExitStack() as stack:
        topics = stack.enter_context(closing(kafka.Topics(settings)))
        partitions = topics.ensure("requests", "decisions")
        if {partition.topic for partition in partitions} != set(names):
            slot["responder_blocked"] = True
            stop.wait(_CHECK_SECONDS)
            return
        # The group is not the store's: a new store must not answer the old requests again.
        consumer = kafka.consumer(
            settings,
            group_id=settings.namespace,
            auto_offset_reset="earliest",
            max_poll_records=1000,
            max_poll_interval_ms=2
            * _OLDEST_SECONDS
            * 1000,  # a poll's records are answered or too old by then
        )
        stack.callback(kafka.close, consumer)
        stack.callback(kafka.close, producer := kafka.producer(settings))
        membership = kafka.Membership(consumer, [requests_topic])
        checked_at = progress_at = time.monotonic()
        while not stop.is_set():
            slot.beat()
            if not membership.settle():
                continue
            if records := [record for some in consumer.poll(timeout_ms=500).values() for record in some]:
                for calls in _fresh_calls(records, slot):
                    if stop.is_set():
                        return  # without a commit, so that the rest are delivered again
                    _send(producer, decisions_topic, calls, _answers(calls, slot, answer))
                    slot.beat()
                consumer.commit_async(callback=lambda *_: None)
                progress_at = time.monotonic()
            if time.monotonic() - checked_at > _CHECK_SECONDS:
                if topics.partitions(names) != partitions:
                    raise RebuildError("the requests or decisions topic has gone or grown")
                slot["responder_blocked"], checked_at = False, time.monotonic()
                mine = [each for each in partitions if kafka.address_of(each) in consumer.assignment()]
                ends = topics.readable_ends(mine).items()
                if all((consumer.position(kafka.address_of(each), 100) or 0) >= end for each, end in ends):
                    progress_at = checked_at
                elif checked_at - progress_at > kafka.STALL_SECONDS:
                    raise RebuildError(f"{requests_topic} has lag and makes no progress", is_fault=True)
        with suppress(kafka.KafkaError):
            consumer.commit(timeout_ms=2000)


def _fresh_calls(records: list[Any], slot: Slot) -> Iterator[list[_Call]]:
    """In groups of about one full call's selections, so that only so many answers are in memory at once.

    A record's age is judged when its turn comes. One with no usable timestamp, or one from the future,
    ages from when it was read.
    """
    read_at = time.time()
    times = record_times(np.array([record.timestamp for record in records], np.intp))
    sent_at = np.where(times == UNDATED, read_at, np.minimum(times / 1000, read_at))
    calls, selections = [], 0
    for record, sent in zip(records, sent_at.tolist(), strict=True):
        if time.time() - sent > _OLDEST_SECONDS:
            slot["requests_expired"] += 1
            continue
        calls.append(call := _call(record))
        selections += count_selections(call.requests)
        if selections >= REQUESTS_PER_CALL:
            yield calls
            calls, selections = [], 0
    if calls:
        yield calls


def _call(record: Any) -> _Call:
    """Decision ids come from the record's place, so one that is delivered twice gets the same ones."""
    try:
        if isinstance(record.value, kafka.Unreadable):
            problem = record.value.problem
            raise RefusalError("too_large" if problem.code == "too_large" else "bad_request", problem.message)
        if len(record.value or b"") > BODY_BYTES:
            raise RefusalError("too_large", f"the record is over the limit of {BODY_BYTES} bytes (1 MiB)")
        asked = _read(record.value or b"")
    except RefusalError as error:
        return _Call(record, [error.failure], False)
    requests: Requests = asked if isinstance(asked, list) else [asked]
    place = f"{record.topic} {record.partition} {record.offset} {record.timestamp}".encode()
    for index, request in enumerate(requests):
        if isinstance(request, TopicRequest) and request.decision_id is None:
            request.decision_id = xxh3_128_hexdigest(place, index)
    return _Call(record, requests, isinstance(asked, list))


def _answers(calls: list[_Call], slot: Slot, answer: Callable[[Requests], list[Reply]]) -> list[bytes]:
    began = time.perf_counter()
    replies = answer([request for call in calls for request in call.requests])
    slot.count_failures(replies)
    remaining = iter(replies)
    values = [
        _encode([next(remaining) for _ in call.requests] if call.is_array else next(remaining))
        for call in calls
    ]
    slot.observe("topic", [time.perf_counter() - began])
    return values


def _send(producer: Any, topic: str, calls: list[_Call], values: list[bytes]) -> None:
    def send(value: bytes, key: bytes | None, headers: list[tuple[str, bytes | None]]) -> Any:
        return producer.send(topic, value, key, [(name, text or b"") for name, text in headers])

    records = [call.record for call in calls]
    sent = [send(value, record.key, record.headers) for record, value in zip(records, values, strict=True)]
    producer.flush()
    for record, future in zip(records, sent, strict=True):
        # The request was perhaps compressed, so even its key and headers alone may be too large.
        for key, headers in ((record.key, record.headers), (record.key, []), (None, [])):
            with suppress(MessageSizeTooLargeError):
                future.get()
                break
            future = send(_encode(_TOO_LARGE), key, headers)
        else:
            future.get()
