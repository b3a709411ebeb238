"""Shares an HTTP process among selection calls, so that a long one does not hold up the others."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from worker.schema import limits
from worker.schema.requests import Failure, RefusalError, Request
from worker.serving.selector import Reply, Selector

_GATHERED_AT_MOST = 48
_ARRAYS_AT_ONCE = 8
# A request on a new connection needs about this many turns of the event loop, from accept to answer.
_TURNS_BETWEEN_SLICES = 10


class Calls:
    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self._loop = asyncio.get_running_loop()
        self._requests: list[Request] = []
        self._futures: list[asyncio.Future[Reply]] = []
        self._gathered: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references
        self._next_slice = asyncio.Lock()
        self._places, self._admitted_bytes = asyncio.Semaphore(_ARRAYS_AT_ONCE), 0

    @asynccontextmanager
    async def admit(self, body: bytes) -> AsyncIterator[None]:
        """An array waits here while it is still bytes: decoded and answered, it is many times larger."""
        if self._admitted_bytes + len(body) > limits.QUEUED_BYTES:
            message = f"calls that wait their turn have reached the limit of {limits.QUEUED_BYTES >> 20} MiB"
            raise RefusalError("unavailable", f"{message}; try again")
        self._admitted_bytes += len(body)
        try:
            async with self._places:
                yield
        finally:
            self._admitted_bytes -= len(body)

    async def answer_all(self, requests: Sequence[Request | Failure]) -> list[Reply]:
        """A slice at a time. However many long calls there are, short ones get in after each slice."""
        replies = self.selector.answer_slice(requests)
        while len(replies) < len(requests):
            replies += await self._answer_later(requests[len(replies) :])
        return replies

    async def _answer_later(self, requests: Sequence[Request | Failure]) -> list[Reply]:
        async with self._next_slice:
            for _ in range(_TURNS_BETWEEN_SLICES):
                await asyncio.sleep(0)
            return self.selector.answer_slice(requests)

    def answer_with_others(self, request: Request) -> asyncio.Future[Reply]:
        """Gathers requests while each turn of the event loop brings more: numpy's cost is mostly fixed."""
        if not self._requests:
            self._loop.call_soon(self._gather, 0)
        self._requests.append(request)
        self._futures.append(future := self._loop.create_future())
        return future

    def _gather(self, before: int) -> None:
        if before < len(self._requests) < _GATHERED_AT_MOST:
            self._loop.call_soon(self._gather, len(self._requests))
            return
        task = self._loop.create_task(self._answer_gathered(self._requests, self._futures))
        self._gathered.add(task)
        task.add_done_callback(self._gathered.discard)
        self._requests, self._futures = [], []

    async def _answer_gathered(self, requests: list[Request], futures: list[asyncio.Future[Reply]]) -> None:
        try:
            replies = self.selector.answer_slice(requests)
            while True:
                for future, reply in zip(futures, replies, strict=False):
                    if not future.done():
                        future.set_result(reply)
                del requests[: len(replies)], futures[: len(replies)]
                if not requests:
                    return
                replies = await self._answer_later(requests)
        except Exception as error:  # a fault must fail these requests, not hang them
            for future in futures:
                if not future.done():
                    future.set_exception(error)
