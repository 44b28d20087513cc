"""What a reference may turn out to be, by the annotations of whatever makes its value."""

from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from types import FunctionType, NoneType
from typing import Any, get_type_hints

from flowkit.definition.references import Reference
from flowkit.values.forms import form_of


def may_be(reference: Reference, keys: tuple[object, ...], value: object) -> bool:
    """Whether the declared types allow a reference, or the part of it that `keys` name, to be `value`."""
    node: Any = reference.__node__
    if reference.__steps__:
        keys = (*(key for _, key in reference.__steps__), *keys)
    if node.kind == "call" and node.via != "detached":  # The usual case, which every step of a plan may be.
        return _may_give(node.target.contract, keys, value)
    return any(_may_give(maker, keys, value) for maker in _makers_of(node))


def _makers_of(node: Any) -> Iterator[object]:
    """Yield each contract, function or class that may make a node's result."""
    pending = [node]
    while pending:
        match (node := pending.pop()).kind:  # Not by class, since `nodes` builds on this module.
            case "call":
                yield str if node.via == "detached" else node.target.contract
            case "compute":
                yield node.function if isinstance(node.function, FunctionType | type) else object
            case "done":
                yield object if type(node.value) is Reference else type(node.value)
            case "gather" | "each":
                yield list
            case "error":
                yield Exception
            case "item":
                yield object
            case "then":
                pending.append(node.following)
            case "branch":
                pending += node.arms
            case "catch":
                pending += node.body, node.handler
            case "join":
                pending += node.members
            case _ if hasattr(node, "body"):  # It says only how another node runs.
                pending.append(node.body)


@lru_cache(maxsize=256)
def _may_give(maker: Any, keys: tuple[object, ...], value: object) -> bool:
    if isinstance(maker, FunctionType):
        try:
            return _allows(get_type_hints(maker).get("return", Any), keys, value)
        except (NameError, TypeError):
            return True
    return _allows(maker if isinstance(maker, type) else maker.result.annotation, keys, value)


def _allows(annotation: Any, keys: tuple[object, ...], value: object) -> bool:
    kind, subject, parts = form_of(annotation)
    if kind == "union":
        return any(_allows(part, keys, value) for part in parts.values())
    if keys:
        name = (
            "value" if kind == "dict" else "item" if kind in ("list", "tuple", "sequence") else str(keys[0])
        )
        return subject is not NoneType and _allows(parts.get(name, Any), keys[1:], value)
    if kind == "choice":
        return value in subject or (isinstance(value, Enum) and value.value in subject)
    return not isinstance(subject, type) or (kind in ("any", "leaf") and isinstance(value, subject))
