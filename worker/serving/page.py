"""The status page: one document that holds no data and loads nothing from other hosts."""

from functools import cache
from importlib.resources import files


@cache
def document() -> tuple[bytes, tuple[tuple[bytes, bytes], ...]]:
    """The page, and the headers to send with it."""
    html = (files("worker.serving") / "status" / "index.html").read_bytes()
    return html, ((b"content-type", b"text/html; charset=utf-8"),)
