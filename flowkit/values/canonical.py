"""Canonical JSON (RFC 8785): equal data gives equal bytes, in any process and any language."""

from collections.abc import Iterator
from typing import Any

import rfc8785

from flowkit.errors import FlowError
from journal import Unstorable
from journal.core.sizes import TOO_DEEP, SizeLimit, check_size

_LIMIT = SizeLimit(64 << 20, "use a digest of the data in its place")
_MAX_PATH_SHOWN = 200


class Uncanonical(FlowError):
    """A value is not plain JSON data. `path` leads to the part at fault, as in `$.items[2]`."""

    code = "uncanonical"

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path} has no canonical JSON form: {reason}")
        self.path = path
        self.reason = reason


def canonical_json(value: Any) -> bytes:
    """Serialise None, bools, text, finite floats, integers within ±(2**53 - 1), lists and dicts."""
    try:
        check_size(value, _LIMIT)
        return rfc8785.dumps(value)
    except Unstorable as error:
        raise Uncanonical("$", str(error)) from None
    except RecursionError:
        raise Uncanonical("$", TOO_DEEP) from None
    except ValueError as error:
        raise next(_faults(value), Uncanonical("$", str(error))) from None


def _faults(root: object) -> Iterator[Uncanonical]:
    """Find the parts that the serialiser refuses, which it does not locate itself."""
    pending: list[tuple[Any, str]] = [(root, "$")]
    while pending:
        value, path = pending.pop()
        path = path if len(path) <= _MAX_PATH_SHOWN else path[:_MAX_PATH_SHOWN] + "…"
        if isinstance(value, list | tuple):
            pending += reversed([(item, f"{path}[{i}]") for i, item in enumerate(value)])
        elif isinstance(value, dict):
            for key in value:
                if not isinstance(key, str) or _refusal(key):
                    yield Uncanonical(path, f"the key {key!r} is not valid text")
            pending += reversed([(item, f"{path}.{key}") for key, item in value.items()])
        elif reason := _refusal(value):
            yield Uncanonical(path, reason)


def _refusal(leaf: Any) -> str | None:
    try:
        rfc8785.dumps(leaf)
    except ValueError as error:
        return "it holds a lone surrogate" if isinstance(leaf, str) else str(error)
    return None
