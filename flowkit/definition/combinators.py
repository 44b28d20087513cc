"""The functions that make nodes out of values and out of other nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Literal, Never, ParamSpec, TypeVar, overload

from flowkit.definition.nodes import (
    Compute,
    Done,
    Each,
    Fail,
    Gather,
    Item,
    Join,
    Node,
    continuation,
    how_to_make_a_node,
)
from flowkit.definition.references import Reference, freeze
from flowkit.definition.scope import item_scope
from flowkit.errors import PlanError
from flowkit.sites import Site, caller_site
from flowkit.values.numbers import is_count
from flowkit.values.ordered_sets import Ordered

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")


class Gathered(tuple[Any, ...]):
    """The results of `gather(*nodes)`: a tuple that also passes for a list, as either may be meant."""

    __slots__ = ()
    __hash__ = tuple.__hash__
    __flowkit_plain__ = True  # It is stored as whichever is declared.

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other


@overload
def done() -> Node[None]: ...
@overload
def done(value: T) -> Node[T]: ...
def done(value: object = None) -> Node[Any]:
    """A node that gives `value`, which may hold other nodes' outputs."""
    return Done(value)


def fail(error: Exception) -> Node[Never]:
    """A node that fails with `error`, whose arguments may be other nodes' outputs."""
    if not isinstance(error, Exception | Reference):
        message = f"fail takes an exception, as in `fail(ValueError(...))`, not {error!r}"
        raise PlanError("invalid_continuation", message, caller_site())
    return Fail(error)


def compute(function: Callable[P, T], /, *arguments: P.args, **named: P.kwargs) -> Node[T]:
    """Apply a pure function to the real values of some outputs. It runs again on every replay."""
    return Compute(function, arguments, named)


@overload
def gather(members: Mapping[str, Node[T]], /) -> Node[dict[str, T]]: ...
@overload
def gather(members: Iterable[Node[T]], /) -> Node[list[T]]: ...
@overload
def gather(a: Node[T], b: Node[U], /) -> Node[tuple[T, U]]: ...
@overload
def gather(a: Node[T], b: Node[U], c: Node[V], /) -> Node[tuple[T, U, V]]: ...
@overload
def gather(a: Node[T], b: Node[U], c: Node[V], d: Node[W], /) -> Node[tuple[T, U, V, W]]: ...
@overload
def gather(*members: Node[T]) -> Node[tuple[T, ...]]: ...
@overload
def gather(**members: Node[T]) -> Node[dict[str, T]]: ...
def gather(*given: Any, **named: Any) -> Node[Any]:
    """Run nodes at once, and give their results as a tuple, a list or a dict, as they were given.

    The first failure fails it at once.
    """
    members, names, pack = _members("gather", "invalid_all_member", given, named)
    return Gather(members, pack, names)


def race(*members: Node[T] | Iterable[Node[T]]) -> Node[T]:
    """Run nodes at once, and give the first to settle, be it a failure. The others are interrupted."""
    return _join("race", 1, members, {})


def first_success(*members: Node[T] | Iterable[Node[T]]) -> Node[T]:
    """Run nodes at once, and give the first to succeed, or the last failure."""
    return _join("first_success", 1, members, {})


@overload
def quorum(needed: int, members: Mapping[str, Node[T]], /) -> Node[dict[str, T]]: ...
@overload
def quorum(needed: int, /, *members: Node[T] | Iterable[Node[T]]) -> Node[list[T]]: ...
@overload
def quorum(needed: int, /, **members: Node[T]) -> Node[dict[str, T]]: ...
def quorum(needed: int, /, *given: Any, **named: Any) -> Node[Any]:
    """Run nodes at once, and give the first `needed` successes, or the failure that rules them out."""
    return _join("quorum", needed, given, named)


@overload
def each(
    items: Sequence[T] | Set[T],
    function: Callable[[T], Node[U]],
    *,
    concurrency: int | None = None,
    errors: Literal["raise"] = "raise",
) -> Node[list[U]]: ...
@overload
def each(
    items: Sequence[T] | Set[T],
    function: Callable[[T], Node[U]],
    *,
    concurrency: int | None = None,
    errors: Literal["collect"],
) -> Node[list[U | Exception]]: ...
def each(items: Any, function: Any, *, concurrency: int | None = None, errors: str = "raise") -> Node[Any]:
    """Run a node for each item of a list that may not be known yet, and give the results in order.

    `function` is called once, now, on a reference to the item. With `errors="collect"`, a failed
    item's exception takes the place of its result.
    """
    if errors not in ("raise", "collect") or not (concurrency is None or is_count(concurrency)):
        message = "each takes errors='raise' or 'collect', and a concurrency of at least 1"
        raise PlanError("invalid_each", message, caller_site())
    if isinstance(function, Node):
        message = "each takes a function of the item, as in `each(urls, fetch)`, not a node"
        raise PlanError("invalid_each", message, caller_site())
    frozen = freeze(items if isinstance(items, Reference | Node) else listed(items, caller_site()))
    item = Item()
    with item_scope(item):
        body = continuation(function, item.use().output, "each")
    return Each(frozen, item, body, concurrency, errors == "collect")


def listed(items: Any, site: Site | None) -> list[Any]:
    """Return the items of a fan-out, which must be in an order that a replay will find again."""
    if isinstance(items, set | frozenset) and not isinstance(items, Ordered):
        fix = "its order can differ in a replay, unless it came from a step, so use `sorted(...)`"
    elif isinstance(items, str | bytes):
        fix = "use `.split()` or `.splitlines()` for its parts, or `[...]` to make it the only item"
    elif isinstance(items, Mapping):
        fix = "choose its `.keys()`, `.values()` or `.items()`"
    elif not isinstance(items, Iterable):
        fix = "use `[...]` to make it the only item"
    else:
        return list(items)
    raise PlanError("invalid_each", f"each takes a list, not {type(items).__name__}: {fix}", site)


def _join(rule: str, needed: int, given: tuple[Any, ...], named: dict[str, Any]) -> Node[Any]:
    members, names, _ = _members(rule, "invalid_join", given, named)
    if not is_count(needed) or needed > len(members):
        message = (
            f"{rule} needs {needed!r} of {len(members)} members: that must be a whole number from 1 to all"
        )
        raise PlanError("invalid_join", message, caller_site())
    return Join(rule, members, needed, names)


def _members(
    function: str, code: str, given: tuple[Any, ...], named: dict[str, Any]
) -> tuple[list[Node[Any]], list[str], type]:
    """Return the nodes however they were given, their names, and the class that holds their results."""
    if given and named:
        raise PlanError(code, f"{function} takes members by position or by name, not both", caller_site())
    group = named or (
        given[0] if len(given) == 1 and not isinstance(given[0], Node | Reference | str) else given
    )
    members: list[Any] = list(
        group.values() if isinstance(group, Mapping) else group if isinstance(group, Iterable) else given
    )
    for member in members:
        if not isinstance(member, Node):
            fix = how_to_make_a_node(member)
            raise PlanError(code, f"{function} takes nodes, not {member!r}: {fix}", caller_site())
        member.use()
    if isinstance(group, Mapping):
        return members, list(group), dict
    return members, [], Gathered if group is given else list
