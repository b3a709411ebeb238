"""The status page: one document that holds no data and loads nothing from other hosts."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files


@cache
def document() -> tuple[bytes, tuple[tuple[bytes, bytes], ...]]:
    """The page, and the headers to send with it. The browser runs no script or style but these."""
    folder = files("worker.serving") / "status"
    html = (folder / "index.html").read_text("utf-8")
    policy = [
        "default-src 'none'; connect-src 'self'; img-src data:",
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so that no name can ever be written as markup
    ]
    for tag, name in (("style", "style.css"), ("script", "script.js")):
        text = (folder / name).read_text("utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        policy.append(f"{tag}-src 'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'")
    return html.encode(), (
        (b"content-type", b"text/html; charset=utf-8"),
        (b"content-security-policy", "; ".join(policy).encode()),
        (b"cache-control", b"no-cache"),
    )
