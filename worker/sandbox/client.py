"""The simulated ad server's HTTP client. It needs no extra, so it also runs in a production image."""

import http.client
from typing import Any
from urllib.parse import urlsplit

import msgspec

from worker.errors import UnavailableError, UserError


class RefusedError(UserError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
        try:
            parts = urlsplit(url)
            self._connection = kinds[parts.scheme](parts.netloc, timeout=10)
            if not parts.hostname or parts.username:
                raise ValueError
        except (KeyError, ValueError, http.client.InvalidURL):
            raise UserError("--worker must be a URL such as http://127.0.0.1:8080") from None
        self.url, self._prefix = url.rstrip("/"), parts.path.rstrip("/")
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    def call(self, method: str, path: str, body: object = None) -> Any:
        payload = None if body is None else msgspec.json.encode(body)
        try:
            self._connection.request(method, self._prefix + path, payload, self._headers)
            response = self._connection.getresponse()
            answer = response.read()
            if response.status < 400:
                return msgspec.json.decode(answer)
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            self._connection.close()
            raise UnavailableError(f"The worker at {self.url} does not answer: {error}") from None
        message = (
            f"{method} {self.url}{path} answered {response.status}: {answer[:300].decode(errors='replace')}"
        )
        raise UnavailableError(message) if response.status >= 500 else RefusedError(message, response.status)
