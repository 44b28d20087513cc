"""Reads a journal's URL, which names a server and the schema that holds the journal."""

import os
import re
from dataclasses import dataclass, field
from hashlib import blake2b
from urllib.parse import unquote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from journal.common.locations import parsed_url, shown
from journal.errors import Unavailable

DEFAULT_SCHEMA = "journal"

_SCHEMA = re.compile(r"(?!pg_)[A-Za-z0-9_-]{1,63}")

# Without these, it takes hours to notice that a server has vanished. The URL may override them.
_DEFAULTS = {
    "fallback_application_name": "flowsquare",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Address:
    """Where a journal is. `location` is safe to print, and `conninfo` may hold a password."""

    location: str
    schema: str
    conninfo: str = field(repr=False)

    @classmethod
    def of(cls, text: str, *, writes: bool = True) -> "Address":
        """Parse a URL. No error message repeats any part of it that might be a password."""
        url = parsed_url(text)

        pairs = [pair for pair in (url["query"] or "").split("&") if pair]
        schemas = [unquote(pair.removeprefix("schema=")) for pair in pairs if pair.startswith("schema=")]
        if len(schemas) > 1 or not all(map(_SCHEMA.fullmatch, schemas)):
            raise Unavailable(
                "give one schema, named with 1 to 63 ASCII letters, digits, - and _, and not starting pg_"
            )
        server = url.string[url.end("scheme") : url.end("place")]
        options = "&".join(pair for pair in pairs if not pair.startswith("schema="))
        try:
            given = conninfo_to_dict(f"postgresql{server}?{options}")
        except (ProgrammingError, UnicodeError) as error:
            has_secret = shown(url.string) != url.string
            why = "check its options, and write % as %25 and & as %26" if has_secret else str(error).strip()
            raise Unavailable(f"the URL cannot be read: {why}") from None
        given.setdefault("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT") or _CONNECT_SECONDS)
        if writes and "," in str(given.get("host") or given.get("hostaddr") or os.environ.get("PGHOST")):
            # Otherwise libpq takes the first host that answers, even if it is a standby.
            given.setdefault("target_session_attrs", os.environ.get("PGTARGETSESSIONATTRS") or "primary")
        conninfo = make_conninfo("", **{**_DEFAULTS, **given, "client_encoding": "UTF8"})
        return cls(shown(url.string), schemas[0] if schemas else DEFAULT_SCHEMA, conninfo)

    @property
    def lock_key(self) -> int:
        """The key of the advisory lock that the journal's writer holds."""
        return _number_for(self.schema)

    def table(self, name: str) -> str:
        """Return a table's name in a form that does not depend on the search path."""
        return f'"{self.schema}"."{name}"'

    def channel(self, topic: str) -> int:
        """Return the number of a topic's channel, which is also the key of the lock that listeners share."""
        return _number_for(f"{self.schema}/{topic}")


def _number_for(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()) >> 1
