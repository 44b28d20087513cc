"""Where a node was made: in which file, under which flows, and inside which fan-out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from flowkit.authority.capabilities import Ceiling
from flowkit.authority.effects import Effects

if TYPE_CHECKING:
    from flowkit.authoring.declaration import Declaration
    from flowkit.plan.nodes import Item, Node


class Site(NamedTuple):
    """A line of the author's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller_site() -> Site | None:
    """Return the nearest line on the stack that is not flowkit's own."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("flowkit."):
        frame = frame.f_back
    return frame and Site(frame.f_code.co_filename, frame.f_lineno)


@dataclass(frozen=True, slots=True)
class Scope:
    """What the nodes made in one body, or in one action's code, have in common."""

    owners: "tuple[Declaration[..., Any], ...]" = ()
    """The flows, or the action, whose code is running, outermost first."""
    ceiling: Ceiling = field(default_factory=Ceiling)
    effects: Effects | None = None
    item: "Item | None" = None
    unused: "dict[Node[Any], None]" = field(default_factory=dict)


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
