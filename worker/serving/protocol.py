"""uvicorn's HTTP protocol, changed in three ways.

- uvicorn drops the body of a request that offers an upgrade, as Java's client does by default. Here the
  offer is ignored, as RFC 9110 allows.
- uvicorn bounds neither a request's headers nor the time to send it. Here both have a limit.
- uvicorn sends an answer's head and body apart, and the second system call and packet cost as much as a
  selection. Here they go in one write.
"""

from http import HTTPStatus
from time import monotonic
from typing import Any, cast

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from worker.schema import limits
from worker.schema.requests import STATUSES, RefusalError
from worker.serving.connections import Connections
from worker.telemetry.board import Slot

_PIECE_BYTES = 4096  # given to the parser between two checks of the limits
_LINGER_SECONDS = 2  # for a refused client to read why; closing while it still sends would reset it


class _Transport:
    """Holds back the head of a 200 until its body comes, or its response ends without one."""

    def __init__(self, transport: Any) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self.head = b""

    def write(self, data: bytes) -> None:
        if not self.head and data.startswith(b"HTTP/1.1 200 "):
            self.head = data
        elif not self.is_closing():  # uvicorn tells only the last of pipelined requests of a hang-up
            self._transport.write(self.head + data)
            self.head = b""

    def close(self) -> None:
        if self.head:
            self.write(b"")
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, connections: Connections, slot: Slot, **options: Any) -> None:
        super().__init__(**options)
        self._connections, self._slot = connections, slot
        self.held_bytes, self.owes_request, self.since = 0, True, monotonic()
        self._is_in_body = False
        # Bytes since the last part of a body or the end of a head. So trailers have the headers' limit too.
        self._header_bytes = 0
        self._is_deaf = False  # what else the client sends is thrown away
        self._is_refused = False

    def connection_made(self, transport: Any) -> None:
        self._output = _Transport(transport)
        super().connection_made(cast(Any, self._output))
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        super().connection_lost(exc)
        self._forget_request()

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        if not self.owes_request:
            self.owes_request, self.since = True, monotonic()
        if not (self._is_in_body and self.cycle.response_complete):  # a refused body is not kept
            self._connections.hold(self, len(data))
        at = 0
        while at < len(data) and not self._is_deaf:
            piece = data[at : at + min(_PIECE_BYTES, limits.HEADER_BYTES - self._header_bytes)]
            at += len(piece)
            self._parse(piece)

    def _parse(self, piece: bytes) -> None:
        self._header_bytes += len(piece)
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as upgrade:
            self._parse_without_upgrade(piece[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if not self._is_deaf:
                self._refuse("bad_request", f"the request is not valid HTTP/1.1: {error}")
        else:
            if self._header_bytes >= limits.HEADER_BYTES or len(self.headers or ()) > limits.HEADERS:
                self._refuse_headers()

    def _parse_without_upgrade(self, rest: bytes) -> None:
        """The parser takes what follows such a head for another protocol, so a new one reads it again."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            return self._refuse("bad_request", "the worker is not a proxy: CONNECT is not supported")
        lines = [b"%s:%s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
        return self._parse(b"%s %s HTTP/%s\r\n%s\r\n%s" % (method, self.url, version, b"".join(lines), rest))

    # The parser calls these four for every request. They name the base class, as `super()` is slower.
    def on_message_begin(self) -> None:
        if not self.owes_request:  # it came in one read with the end of the last request
            self.owes_request, self.since = True, monotonic()
        HttpToolsProtocol.on_message_begin(self)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if len(self.headers) > limits.HEADERS:
            self._refuse_headers()
        if not self._is_deaf and not self.parser.should_upgrade():
            self._is_in_body = True
            HttpToolsProtocol.on_headers_complete(self)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._is_in_body:
            HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        if not self._is_in_body:
            return
        self._header_bytes, self._is_in_body, self.owes_request = 0, False, False
        HttpToolsProtocol.on_message_complete(self)
        if len(self.pipeline) >= limits.PIPELINED_REQUESTS:
            # This one's answer closes the connection. HTTP has the client send the later ones again.
            self.cycle.keep_alive, self._is_deaf = False, True
        elif self.cycle.response_complete:  # it was refused before its body had come
            self._release_if_idle()

    def on_response_complete(self) -> None:
        if self._output.head:
            self._output.write(b"")
        if self.pipeline:
            super().on_response_complete()
        elif not self._output.is_closing():  # as uvicorn's own, but `expire` stands in for its timer
            self.flow.resume_reading()
            self._release_if_idle()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._connections.hold(self, self._output.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        """An idle connection keeps nothing of its last request."""
        if self.flow.write_paused or (self.cycle and not self.cycle.response_complete):
            return
        if not self.owes_request:
            self._connections.release(self)
            self._forget_request()
            self.since = monotonic()
        elif self.held_bytes > limits.HEADER_BYTES and not self._is_in_body:
            # A client that pipelines may never be idle, but only the head that it has begun is left.
            self._connections.release(self)
            self._connections.hold(self, self._header_bytes)

    def _forget_request(self) -> None:
        self.cycle = self.scope = self.headers = None  # type: ignore[assignment]
        self.url = b""

    def expire(self, now: float) -> None:
        waited = now - self.since
        if self._is_refused:
            if waited > _LINGER_SECONDS:
                self._output.abort()
        elif self.owes_request and waited > limits.REQUEST_SECONDS:
            self._refuse(
                "timeout", f"the request was not complete within the limit of {limits.REQUEST_SECONDS} s"
            )
        elif waited > self.timeout_keep_alive:
            self._output.abort()

    def evict(self, cause: str) -> None:
        self._refuse("unavailable", f"{cause}; try again")
        self._connections.remove(self)
        self._output.abort()

    def _refuse_headers(self) -> None:
        self._refuse(
            "headers_too_large",
            f"the limit is {limits.HEADERS} headers, and {limits.HEADER_BYTES} bytes with the request line",
        )

    def _refuse(self, code: str, message: str) -> None:
        """Ends the connection, with an error object if the client would take it for the right request's."""
        if self._is_refused or self._output.is_closing():
            return
        self._is_refused, self._is_deaf, self.since = True, True, monotonic()
        cycle = self.cycle
        if self.pipeline or (self.owes_request and not self._is_in_body and _is_unanswered(cycle)):
            self._output.abort()  # an earlier request still waits for its answer
            return
        if _is_unanswered(cycle):
            cycle.disconnected = True
            cycle.message_event.set()
            is_awaited = not cycle.response_started
        else:
            is_awaited = self.owes_request and not self._is_in_body and self.held_bytes > 0
        if is_awaited:
            self._write_error(code, message)
        self._output.write_eof()
        self.flow.resume_reading()

    def _write_error(self, code: str, message: str) -> None:
        failure, status = RefusalError(code, message).failure, HTTPStatus(STATUSES[code])
        self._slot.count_failures([failure])
        body = msgspec.json.encode(failure)
        self._output.write(
            b"HTTP/1.1 %d %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
            b"connection: close\r\n\r\n%s" % (status, status.phrase.encode(), len(body), body)
        )


def _is_unanswered(cycle: Any) -> bool:
    return cycle is not None and not cycle.response_complete
