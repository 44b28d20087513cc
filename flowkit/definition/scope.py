"""Where a node was made: under which flows, and inside which fan-out."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from flowkit.authority.capabilities import UNLIMITED, Ceiling
from flowkit.authority.effects import Effects

if TYPE_CHECKING:
    from flowkit.definition.declaration import Declaration
    from flowkit.definition.nodes import Item, Node


class Scope(Struct, frozen=True):
    """What the nodes made in one body, or in one action's code, have in common."""

    owners: "tuple[Declaration[..., Any], ...]" = ()
    """The flows, or the action, whose code is running, outermost first."""
    ceiling: Ceiling = UNLIMITED
    effects: Effects | None = None
    item: "Item | None" = None
    unused: "dict[Node[Any], None]" = {}


current_scope: ContextVar[Scope | None] = ContextVar("flowkit_scope", default=None)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current_scope.set(scope)
    try:
        yield
    finally:
        current_scope.reset(token)


def per_item(item: "Item") -> Scope:
    return replace(current_scope.get() or Scope(), item=item)
