"""Telling a database's URL from a path, and showing one without its password."""

import os
import re
from typing import TypeAlias
from urllib.parse import unquote

from journal.errors import Unavailable

Location: TypeAlias = str | os.PathLike[str]
"""A file's path, `":memory:"`, or a URL such as `postgresql://user@host/database?schema=name`."""

URL = re.compile(
    r"(?P<scheme>[\w+.-]+)://(?:(?P<user>[^:@/?]*)(?::[^@/?]*)?@)?(?P<place>[^@?]*)(?:\?(?P<query>[^@]*))?"
)
"""A URL in which it is certain where a password ends."""

_EXAMPLE = "postgresql://user@host/database?schema=name"
# `Path` makes one slash of two.
_URL_MARK = re.compile(r"://|^postgres(?:ql)?:/")
_SECRET = re.compile("password|secret|key$", re.IGNORECASE)


def is_url(location: Location) -> bool:
    """Return whether a location is meant as a database's URL."""
    return _URL_MARK.search(os.fspath(location)) is not None


def parsed_url(text: str) -> re.Match[str]:
    """Take a PostgreSQL URL apart. No refusal repeats any part of it that might be a password."""
    text = trimmed(text)
    url = URL.fullmatch(text)
    if url is None and "://" not in text:
        raise Unavailable(f"a URL is a string, not a Path, and has two slashes: write {_EXAMPLE}")
    if url is None and not URL.match(text):
        raise Unavailable(f"a URL starts with its scheme, without quotes or a prefix: write {_EXAMPLE}")
    if url is None:
        raise Unavailable(
            "it is unclear where this URL's password ends: in a name or a password, "
            "write @ as %40, / as %2F and ? as %3F"
        )
    if url["scheme"].lower() not in ("postgresql", "postgres"):
        raise Unavailable(f"a journal cannot be kept at {url['scheme']}://: give a path, or {_EXAMPLE}")
    return url


def shown(location: Location) -> str:
    """Return a location in a form that is safe to print."""
    text = os.fspath(location)
    if not is_url(text):
        return text
    url = URL.fullmatch(trimmed(text))
    if url is None:
        return f"{trimmed(text).partition(':')[0]}://..."
    user = f"{url['user']}@" if url["user"] else ""
    options = [pair for pair in (url["query"] or "").split("&") if "=" in pair and not _is_secret(pair)]
    return f"{url['scheme']}://{user}{url['place']}{'?' * bool(options)}{'&'.join(options)}"


def without_passwords(message: str) -> str:
    """Return a message that may repeat what someone typed, with each URL in it as `shown` gives it."""
    return re.sub(r"(?<![\w+.-])[\w+.-]+://\S*[^\s.,'\")]", lambda found: shown(found[0]), message)


def trimmed(url: str) -> str:
    """Return a URL without the byte order mark or the line end of a file that it was read from."""
    return url.removeprefix("\ufeff").strip()


def _is_secret(pair: str) -> bool:
    name = unquote(pair.partition("=")[0])
    return name != "sslkey" and _SECRET.search(name) is not None
