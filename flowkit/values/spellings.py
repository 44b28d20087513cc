"""What to look for, given a secret's value: which parts of it are private, and how each may be spelled."""

import json
import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterator
from urllib.parse import quote, quote_plus, unquote

_SECRET_NAME = r"(?i:password|passwd|pwd|secret|token|key|signature|sig)"
_URL = re.compile(r"[\w+.:-]+://(?:(?P<user>[^:/]*)(?::(?P<password>.*))?@)?[^/?#]*(?P<rest>\S*)")
_JSON_FIELD = re.compile(rf'{_SECRET_NAME}"\s*:\s*("(?:[^"\\]|\\.)*")')
_SETTING = re.compile(rf"{_SECRET_NAME}=(?:'([^']+)'|([^\s;&]+))")
_WEB_TOKEN = re.compile(r"eyJ[\w-]+\.[\w-]+\.([\w-]+)")
_AFTER_SCHEME = re.compile(r"(?:Bearer|Basic|Token) (\S+)")
_PEM_BODY = re.compile(r"-----BEGIN [A-Z ]+-----([^-]+)-----END")
_PATH_TOKEN = re.compile(r"[\w%+~-]{16,}")
_UNLIKE_WORDS = re.compile(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]|[A-Z]{2}[a-z]|\d{8}|[^\W\d_]{16}")


def looks_random(text: str) -> bool:
    """Return whether a text mixes letters, digits and cases in a way that ordinary words do not."""
    return _UNLIKE_WORDS.search(text) is not None


def private_parts(value: str) -> list[str]:
    """Return the parts of a secret that must not be seen even alone.

    That is all of it, unless it has a known structure. A URL's scheme and host, the names in a JSON key
    file and the header of a web token are shared with innocent text.
    """
    if url := _URL.fullmatch(value):
        return _private_in_url(url)
    if known := _WEB_TOKEN.fullmatch(value) or _AFTER_SCHEME.fullmatch(value):
        return private_parts(known[1])
    if value.startswith("{") and (fields := _JSON_FIELD.findall(value)):
        return [part for field in fields for part in private_parts(_unquoted(field))]
    if bodies := _PEM_BODY.findall(value):
        return [body.strip() for body in bodies]
    if re.search("[ ;]", value) and (settings := _settings_in(value)):
        return settings
    return [value]


def text_spellings(text: str) -> set[str]:
    """Return a text as it is, and as `repr`, JSON, a URL and the `repr` of its bytes write it."""
    data = text.encode(errors="surrogateescape")
    escaped = {
        text,
        repr(text)[1:-1],
        repr(f'{text}"')[1:-2],  # Beside a double quote, a single one is escaped.
        repr(data)[2:-1],
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
    }
    for _ in range(2):  # A message that quotes it may be quoted in turn, and is then stored as JSON.
        escaped |= {json.dumps(spelling, ensure_ascii=False)[1:-1] for spelling in escaped}
    return escaped | {quote(data), quote(data, safe=""), quote_plus(data)}


def base64_spellings(text: str) -> Iterator[str]:
    """Yield the Base64 of a text, and what stays of it whatever comes before and after, such as `user:`."""
    data = text.encode(errors="surrogateescape")
    for encode in (b64encode, urlsafe_b64encode):
        for before, shared_characters in enumerate((0, 2, 3)):
            encoded = encode(bytes(before) + data).decode()
            yield encoded[shared_characters:]
            yield encoded[shared_characters : (before + len(data)) * 4 // 3]


def _private_in_url(url: re.Match[str]) -> list[str]:
    parts = _settings_in(url["rest"]) + list(filter(looks_random, _PATH_TOKEN.findall(url["rest"])))
    if url["password"]:
        # In `postgresql://postgres:postgres@db`, the password alone gives nothing away.
        if url["password"] not in url[0][: url.start("password")] + url[0][url.end("password") :]:
            parts.append(url["password"])
    elif url["user"] and looks_random(url["user"]):
        parts.append(url["user"])
    return [*parts, *map(unquote, parts)]


def _settings_in(text: str) -> list[str]:
    return [quoted or bare for quoted, bare in _SETTING.findall(text)]


def _unquoted(literal: str) -> str:
    try:
        return str(json.loads(literal))
    except ValueError:
        return literal[1:-1]
