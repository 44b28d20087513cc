"""What is kept of the HTTP response that an error holds: enough to decide whether to retry, and when."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

SUMMARISED = ("response", "headers", "hdrs")
"""The attributes that `recordable` may keep a part of."""

_CREDENTIAL = re.compile(
    r"authorization|authentication|cookie|credential|password|secret|session|signature|(auth|jwt|key|token)$"
)
"""`x-ratelimit-remaining-tokens` and `www-authenticate` are none."""


@dataclass(frozen=True, eq=False)
class Headers(Mapping[str, str]):
    """Headers by name, in any case."""

    by_name: dict[str, str]

    def __getitem__(self, name: str) -> str:
        return self.by_name[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __len__(self) -> int:
        return len(self.by_name)


@dataclass(frozen=True)
class Response:
    """Stands in for a response of httpx, of requests, or of an SDK that builds on one."""

    status_code: int
    headers: Headers

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"the response's {name!r} was not recorded, since it may be large or private: an error keeps "
            "only `status_code` and `headers`. Catch it in the action, and return or raise what you need"
        )


def recordable(name: str, attribute: Any) -> object:
    """Return what to record for an error's attribute. urllib and aiohttp put the headers on the error."""
    if name == "response" and isinstance(status := getattr(attribute, "status_code", None), int):
        if hasattr(headers := getattr(attribute, "headers", None), "items"):
            return Response(int(status), _without_credentials(headers))
    elif name in ("headers", "hdrs") and hasattr(attribute, "items") and type(attribute) is not dict:
        return _without_credentials(attribute)
    return attribute


def _without_credentials(headers: Any) -> Headers:
    kept = {str(name).lower(): str(value) for name, value in headers.items()}
    if "location" in kept:  # A redirect may carry a token or a signature.
        kept["location"] = re.split("[?#]", kept["location"])[0]
    return Headers({name: value for name, value in kept.items() if not _CREDENTIAL.search(name)})
