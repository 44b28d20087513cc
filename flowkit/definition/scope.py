"""Where a node was made: under which flows, and inside which fan-out."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from flowkit.authority.capabilities import UNLIMITED, Ceiling
from flowkit.authority.effects import Effects
from flowkit.definition.declaration import Declaration
from flowkit.definition.references import NodeBase


class Scope(Struct, frozen=True):
    """What the nodes made in one body, or in one action's code, have in common."""

    owners: tuple[Declaration[..., Any], ...] = ()
    """The flows, or the action, whose code is running, outermost first."""
    ceiling: Ceiling = UNLIMITED
    effects: Effects | None = None
    item: NodeBase | None = None
    """Inside the function of an `each`, the node that stands for the item."""
    unused: dict[NodeBase, None] = {}
    """The nodes that were made here and that nothing has taken yet, in order."""


current_scope: ContextVar[Scope | None] = ContextVar("flowkit_scope", default=None)


@contextmanager
def item_scope(item: NodeBase) -> Iterator[None]:
    """Mark the nodes that are made in the block as running once for each item of an `each`."""
    token = current_scope.set(replace(current_scope.get() or Scope(), item=item))
    try:
        yield
    finally:
        current_scope.reset(token)
