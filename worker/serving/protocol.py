"""uvicorn's HTTP protocol, with an answer's head and body in one write.

uvicorn sends them apart, and the second system call and packet cost as much as a selection.
"""

from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class _Transport:
    """Holds back the head of a 200 until its body comes, or its response ends without one."""

    def __init__(self, transport: Any) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self.head = b""

    def write(self, data: bytes) -> None:
        if not self.head and data.startswith(b"HTTP/1.1 200 "):
            self.head = data
        else:
            self._transport.write(self.head + data)
            self.head = b""

    def close(self) -> None:
        if self.head:
            self.write(b"")
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class OneWriteProtocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        self._output = _Transport(transport)
        super().connection_made(cast(Any, self._output))

    def on_response_complete(self) -> None:
        if self._output.head:
            self._output.write(b"")
        super().on_response_complete()
