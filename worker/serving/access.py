"""Who may select, read and change."""

import hmac
from urllib.parse import urlsplit

from worker.errors import UserError
from worker.schema.requests import RefusalError
from worker.settings import Settings, is_loopback

Headers = dict[bytes, bytes]


class Access:
    def __init__(self, settings: Settings) -> None:
        self._token, self._admin = (
            token.encode() if token else None for token in (settings.token, settings.admin_token)
        )
        self._is_local = is_loopback(settings.listen.host)
        self._is_open = not self._token and (self._is_local or settings.no_auth)
        if not self._is_open and not self._token and not self._admin:
            raise UserError(
                f"--listen {settings.listen} is not a loopback address: set --token (and --admin-token), "
                "or pass --no-auth to let anyone select and read"
            )

    def check(self, headers: Headers, changes: bool = False) -> None:
        """Raises RefusalError. Selecting and reading take the same right."""
        if changes and self._is_open and not self._admin and self._is_local:
            return _refuse_web_pages(headers)
        if not changes and self._is_open:
            return _refuse_web_pages(headers) if self._is_local and b"origin" in headers else None
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        given = given.strip() if scheme.lower() == b"bearer" else b""
        if self._admin and hmac.compare_digest(given, self._admin):
            return None
        if self._token and hmac.compare_digest(given, self._token):
            if not changes:
                return None
        elif self._token or self._admin:
            raise RefusalError("unauthorized", "send a valid token in `Authorization: Bearer TOKEN`")
        raise RefusalError("forbidden", "changes need the admin token (--admin-token)")


def _refuse_web_pages(headers: Headers) -> None:
    """A page in the operator's browser can reach loopback too, even by its own name (DNS rebinding)."""
    host = headers.get(b"host", b"localhost").decode("latin-1")
    origin = headers.get(b"origin", b"").decode("latin-1")
    try:
        is_own_name = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_own_name = False
    if not is_own_name or origin not in ("", f"http://{host}"):
        raise RefusalError(
            "forbidden", "without a token, this must come from a program that calls a loopback address"
        )
