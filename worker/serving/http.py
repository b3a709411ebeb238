"""The HTTP door, as a bare ASGI application: a framework would cost more than a selection does."""

import asyncio
from time import perf_counter
from typing import Any

import msgspec

from worker.schema.limits import BODY_BYTES
from worker.schema.requests import STATUSES, Failure, RankRequest, RefusalError, Request, RequestReader
from worker.serving import page
from worker.serving.access import Access
from worker.serving.api import JSON, Api, Response, not_ready
from worker.serving.calls import Calls
from worker.serving.selector import Selector
from worker.settings import Settings
from worker.telemetry.board import Slot

_READERS: dict[bytes, RequestReader[Any]] = {
    b"/v1/select": RequestReader(Request),
    b"/v1/rank": RequestReader(RankRequest),
}
_SMALL_BODY_BYTES = 64 << 10  # decoded in well under a millisecond, or a few if it is malformed
_encode = msgspec.json.Encoder().encode


class _HungUpError(Exception):
    """The connection ended before the body did. What came of the body must not be acted on."""


class App:
    def __init__(self, settings: Settings, slot: Slot, api: Api) -> None:
        self._access, self._slot, self._api = Access(settings), slot, api
        self._readers = _READERS if "select" in settings.roles else {}
        self._calls: Calls | None = None
        self.latencies: list[float] = []

    def load(self, selector: Selector) -> None:
        self._calls = Calls(selector)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        began, status, headers = perf_counter(), 200, JSON
        try:
            if (reader := self._readers.get(scope["raw_path"])) and scope["method"] == "POST":
                self._access.check(dict(scope["headers"]))
                message = await receive()
                body = message.get("body", b"")
                if message.get("more_body", True) or len(body) > BODY_BYTES:
                    body = await _rest_of_body(body, message, receive)
                if not (calls := self._calls):
                    raise not_ready()
                if body[:1] == b"{" and len(body) <= _SMALL_BODY_BYTES:
                    body = await _answer_one(calls, reader.read(body))
                else:
                    body = await self._answer_any(calls, reader, body)
                self.latencies.append(perf_counter() - began)
            else:
                status, body, headers = await self._other(scope, receive)
        except RefusalError as error:
            status, body, headers = self._refusal(scope, error.failure)
        except _HungUpError:
            return
        length = (b"content-length", b"%d" % len(body))
        await send({"type": "http.response.start", "status": status, "headers": (*headers, length)})
        await send({"type": "http.response.body", "body": body})

    async def _answer_any(self, calls: Calls, reader: RequestReader[Any], body: bytes) -> bytes:
        async with calls.admit(body):
            is_small = len(body) <= _SMALL_BODY_BYTES
            asked = reader.read(body) if is_small else await asyncio.to_thread(reader.read, body)
            if not isinstance(asked, list):
                return await _answer_one(calls, asked)
            replies = await calls.answer_all(asked)
            self._slot.count_failures(replies)
            return _encode(replies)

    async def _other(self, scope: dict[str, Any], receive: Any) -> Response:
        path, method = scope["raw_path"], "GET" if scope["method"] == "HEAD" else scope["method"]
        if path in _READERS and not self._readers:
            raise RefusalError("not_found", "this worker only ingests: its --roles lack `select`")
        routes, names = ({}, []) if path in _READERS else self._api.match(path)
        if method not in routes:
            allowed = ", ".join(routes) or "POST"
            status, body, headers = self._refusal(
                scope, RefusalError("method_not_allowed", f"use {allowed}").failure
            )
            return Response(status, body, (*headers, (b"allow", allowed.encode())))
        route = routes[method]
        if route.right != "none":
            self._access.check(dict(scope["headers"]), changes=route.right == "change")
        body = await _rest_of_body(b"", {"more_body": True}, receive)
        self._slot.observe("http", self.latencies)
        return await self._api.run(route, names, scope["query_string"], body)

    def _refusal(self, scope: dict[str, Any], failure: Failure) -> Response:
        if scope["raw_path"] != b"/readyz":
            self._slot.count_failures([failure])
        status = STATUSES[failure.error.code]
        # A browser cannot send a token for the page itself. The page holds no data, and asks for the token.
        body, headers = (
            page.document() if (status, scope["raw_path"]) == (401, b"/") else (_encode(failure), JSON)
        )
        return Response(
            status, body, (*headers, (b"www-authenticate", b"Bearer")) if status == 401 else headers
        )


async def _answer_one(calls: Calls, request: Any) -> bytes:
    if request.arms or request.k:
        reply = await calls.answer_with_others(request)
    else:
        (reply,) = calls.selector.answer_slice((request,))
    if type(reply) is Failure:
        raise RefusalError(reply.error.code, reply.error.message)
    return _encode(reply)


async def _rest_of_body(body: bytes, message: dict[str, Any], receive: Any) -> bytes:
    parts, size = [body], len(body)
    while size <= BODY_BYTES and message.get("more_body"):
        message = await receive()
        parts.append(message.get("body", b""))
        size += len(parts[-1])
    if message["type"] == "http.disconnect":
        raise _HungUpError
    if size > BODY_BYTES:
        raise RefusalError("too_large", f"the body is over the limit of {BODY_BYTES} bytes (1 MiB)")
    return b"".join(parts)
