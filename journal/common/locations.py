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
# libpq's other form, `host=... password=...`, and that of ADO.NET and ODBC, which has semicolons.
_KEYWORD = r"(?:host|hostaddr|port|dbname|user|service|sslmode|passfile|server|database)\s*="
_PASSWORD = r"(?:password|pwd)\s*="
_KEYWORDS_MARK = re.compile(
    rf"""(?:^|[\s;"'])(?:ssl)?{_PASSWORD}"""
    rf"""|^["']?{_KEYWORD}.*[\s;]\w+\s*=|^["']?\w+\s*=.*[\s;]{_KEYWORD}"""
    # One pair alone, unless it looks like a file's name, or like a folder named `host=a` in a path.
    r"|^(?:host|hostaddr|dbname|service)\s*=\s*(?:/\S*|[^\s/]+)(?<!\.journal)(?<!\.square)$",
    re.IGNORECASE | re.DOTALL,
)
_SECRET = re.compile("password|secret|key$", re.IGNORECASE)


def is_url(location: Location) -> bool:
    """Return whether a location is meant to name a database on a server, and so is no file's path."""
    text = os.fspath(location)
    return _URL_MARK.search(text) is not None or _is_keywords(text)


def parsed_url(text: str) -> re.Match[str]:
    """Take a PostgreSQL URL apart. No refusal repeats any part of it that might be a password."""
    text = trimmed(text)
    if _is_keywords(text):
        raise Unavailable(
            f"a server is named by a URL, not by `keyword=value` pairs: write {_EXAMPLE}. "
            "If this is a file, start its path with ./"
        )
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
    if _is_keywords(text):
        return re.split("[=:]", trimmed(text))[0] + "=..."
    url = URL.fullmatch(trimmed(text))
    if url is None:
        return f"{trimmed(text).partition(':')[0]}://..."
    user = f"{url['user']}@" if url["user"] else ""
    options = [pair for pair in (url["query"] or "").split("&") if "=" in pair and not _is_secret(pair)]
    query = f"?{'&'.join(options)}" if options else ""
    return f"{url['scheme']}://{user}{url['place']}{query}"


def without_passwords(message: str) -> str:
    """Return a message that may repeat what someone typed, with each URL in it as `shown` gives it."""
    message = re.sub(r"(?<![\w+.-])[\w+.-]+://\S*[^\s.,'\")]", lambda found: shown(found[0]), message)
    # Quoting may have changed on the way here, so nothing says where such a password ends.
    return re.sub(f"(?is)({_PASSWORD}).*", r"\1...", message)


def trimmed(url: str) -> str:
    """Return a URL without the byte order mark or the line end of a file that it was read from."""
    return url.removeprefix("\ufeff").strip()


def _is_keywords(text: str) -> bool:
    return not text.startswith(("/", "./", "../")) and _KEYWORDS_MARK.search(trimmed(text)) is not None


def _is_secret(pair: str) -> bool:
    name = unquote(pair.partition("=")[0])
    return name != "sslkey" and _SECRET.search(name) is not None
