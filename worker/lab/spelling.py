"""Warns of names in a user's file that differ only in case, punctuation or Unicode form."""

import re
import unicodedata
from collections.abc import Iterable


def check_spelling(names: Iterable[str], kind: str) -> list[str]:
    """At most one warning. Names are exact, as in the service, so a stray spelling splits a thing in two."""
    seen: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"\W", "", unicodedata.normalize("NFKC", name).casefold())
        if (first := seen.setdefault(plain or name, name)) != name:
            return [f"{first!r} and {name!r} count as two {kind}. If they are one, spell them alike."]
    return []
