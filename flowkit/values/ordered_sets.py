"""Sets that iterate in the same order in every process.

A plain set iterates by its members' hashes, and those of text differ from one process to the next. Code
that loops over a step's set would then do something else in a replay. So each set that is read back
becomes a subclass that iterates in the order of `sort_key`, and so do the sets that are made from it.

A set of numbers is the exception. Their hashes are the same everywhere, and stored runs depend on the
order that those give. That order also depends on how the set was filled, so even a copy may not have it.
Such a set therefore keeps the plain set that it was made from, makes each change to that too, and
iterates over that. Its JSON is in that order as well, since the JSON fills the next step's set.
"""

# ruff: noqa: SLF001 - the attributes are private to this module, so that a user's set shows none.

import copy
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from operator import is_
from typing import Any, ClassVar, TypeVar, cast
from uuid import UUID

import msgspec

from flowkit.values.copies import IMMUTABLE
from flowkit.values.forms import stored_fields
from flowkit.values.sorting import sort_key
from flowkit.values.subclasses import with_items

T = TypeVar("T")

_RESORT_ABOVE = 1 / 8
"""When a change touches more than this share of a set, sorting again beats placing each member."""


class Ordered:
    """What `OrderedSet` and `OrderedFrozenSet` share."""

    _plain_class: ClassVar[Any]
    _numbers: Any = None
    """The plain set whose order this one has, for as long as it holds only numbers."""
    _sorted: deque[Any] | None = None
    """Otherwise the members in order, once somebody has asked for that."""

    def __iter__(self) -> Iterator[Any]:
        return self._iterate_sorted() if self._numbers is None else iter(self._numbers)

    def __repr__(self) -> str:
        if not self:
            return repr(self._plain_class())
        members = f"{{{', '.join(map(repr, self))}}}"
        return members if self._plain_class is set else f"frozenset({members})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),), {"_numbers": self._numbers}

    def _iterate_sorted(self) -> Iterator[Any]:
        members = self._sorted_members()
        try:
            yield from members
        except RuntimeError:  # Its message would speak of a deque.
            raise RuntimeError("Set changed size during iteration") from None

    def _sorted_members(self) -> deque[Any]:
        if self._sorted is None:
            members = list(self._plain_class.__iter__(self))
            is_text = set(map(type, members)) == {str}  # The usual case, and much faster with no key.
            self._sorted = deque(sorted(members, key=None if is_text else sort_key))
        return self._sorted


class OrderedFrozenSet(Ordered, frozenset[Any]):
    _plain_class = frozenset


class OrderedSet(Ordered, set[Any]):
    _plain_class = set

    def __copy__(self) -> set[Any]:
        return self.copy()  # By way of `__reduce__`, the two would share `_numbers`.

    def add(self, member: Any, /) -> None:
        self._change(set.add, member, added=() if member in self else (member,))

    def discard(self, member: Any, /) -> None:
        if member in self:
            self._change(set.discard, member, removed=(member,))

    def remove(self, member: Any, /) -> None:
        self._change(set.remove, member, removed=(member,))

    def pop(self) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        member = self._sorted_members().popleft() if self._numbers is None else self._numbers.pop()
        super().remove(member)
        return member

    def clear(self) -> None:
        super().clear()
        self._forget_order()
        if self._numbers is not None:
            self._numbers.clear()

    def update(self, *others: Iterable[Any]) -> None:
        for other in map(_reusable, others):
            self._change(set.update, other, added=set(other).difference(self))

    def difference_update(self, *others: Iterable[Any]) -> None:
        for other in map(_reusable, others):
            self._change(set.difference_update, other, removed=set.intersection(self, other))

    def intersection_update(self, *others: Iterable[Any]) -> None:
        for other in map(_reusable, others):
            self._change(set.intersection_update, other, removed=set.difference(self, other))

    def symmetric_difference_update(self, other: Iterable[Any], /) -> None:
        other = _reusable(other)
        added, removed = set(other).difference(self), set.intersection(self, other)
        self._change(set.symmetric_difference_update, other, added=added, removed=removed)

    def _change(
        self,
        change: Callable[[Any, Any], None],
        operand: object,
        added: Collection[Any] = (),
        removed: Collection[Any] = (),
    ) -> None:
        """Apply a method of `set`, and keep the order up to date."""
        change(self, operand)
        if self._numbers is not None and _are_numbers(added) and _keeps_hash_order(operand):
            change(self._numbers, _plain(operand))
            return
        self._numbers = None
        if self._sorted is None or len(added) + len(removed) > len(self) * _RESORT_ABOVE:
            self._forget_order()
            return
        for member in removed:
            _remove_sorted(self._sorted, member)
        for member in added:
            insort(self._sorted, member, key=sort_key)

    def _forget_order(self) -> None:
        if self._sorted is not None:
            self._sorted.clear()  # So that a loop over it raises, as one over a plain set would.
        self._sorted = None


def _combining(name: str) -> Callable[..., Any]:
    """Return the method of this name that makes a new set."""

    def combine(self: Ordered, *others: object) -> Any:
        operands = (self, *others)
        result = getattr(self._plain_class, name)(*map(_plain, operands))
        if result is NotImplemented:
            return result
        return _ordered(result, may_keep_order=all(map(_keeps_hash_order, operands)))

    return combine


def _in_place(name: str) -> Callable[..., Any]:
    """Return the operator that stands for the method of this name."""

    def change(self: OrderedSet, other: object) -> Any:
        if not isinstance(other, set | frozenset):
            return NotImplemented
        getattr(self, name)(other)
        return self

    return change


for _name in (
    *("copy", "union", "intersection", "difference", "symmetric_difference"),
    *("__or__", "__and__", "__sub__", "__xor__", "__ror__", "__rand__", "__rsub__", "__rxor__"),
):
    setattr(Ordered, _name, _combining(_name))
for _operator, _name in {
    "__ior__": "update",
    "__iand__": "intersection_update",
    "__isub__": "difference_update",
    "__ixor__": "symmetric_difference_update",
}.items():
    setattr(OrderedSet, _operator, _in_place(_name))

# Messages name a value's class, and its author wrote `set`. Pickle goes by `__qualname__`.
OrderedSet.__name__, OrderedFrozenSet.__name__ = "set", "frozenset"


def class_of(value: object) -> Any:
    """Return a value's class as an annotation would name it."""
    return value._plain_class if isinstance(value, Ordered) else type(value)


def with_ordered_sets(value: T) -> T:
    """Return an equal value in which every set is ordered. Only the parts that hold a set are copied.

    Somebody else's subclass of a set is left alone, since only they know how to make one.
    """
    return cast(T, _order_within(value))


def _order_within(value: Any) -> Any:
    kind: Any = type(value)
    if kind in IMMUTABLE:
        return value
    if class_of(value) in (set, frozenset):
        if members := _changed(value):
            return _ordered(class_of(value)(members), may_keep_order=False)
        return value if isinstance(value, Ordered) else _ordered(value, may_keep_order=True)
    if isinstance(value, tuple):
        return with_items(value, tuple(items)) if (items := _changed(value)) else value
    if isinstance(value, list) or kind is deque:
        if items := _changed(value):
            value = deque(items, value.maxlen) if kind is deque else with_items(value, items)
    elif isinstance(value, dict):
        if pairs := _changed(list(value.items())):
            value = with_items(value, dict(pairs))
    elif fields := _changed([getattr(value, name, None) for name in stored_fields(kind)]):
        value = _with_fields(value, dict(zip(stored_fields(kind), fields, strict=True)))
    return value


def _changed(parts: Collection[Any]) -> list[Any] | None:
    """Return some parts with their sets ordered, or `None` if that changes none of them."""
    if IMMUTABLE.issuperset(map(type, parts)):
        return None
    ordered = list(map(_order_within, parts))
    return None if all(map(is_, ordered, parts)) else ordered


def _with_fields(record: Any, fields: dict[str, Any]) -> Any:
    """Copy a record without running its constructor or its validators, even if it is frozen."""
    made = copy.copy(record)
    assign = msgspec.structs.force_setattr if isinstance(record, msgspec.Struct) else object.__setattr__
    for name, part in fields.items():
        if part is not getattr(record, name, None):
            assign(made, name, part)
    return made


def _ordered(plain: set[Any] | frozenset[Any], *, may_keep_order: bool) -> Ordered:
    made = OrderedSet(plain) if isinstance(plain, set) else OrderedFrozenSet(plain)
    if may_keep_order and _are_numbers(plain):
        made._numbers = plain
    return made


def _plain(operand: object) -> object:
    return operand._numbers if isinstance(operand, Ordered) and operand._numbers is not None else operand


def _keeps_hash_order(operand: object) -> bool:
    """Whether numbers that are taken from this arrive in the same order in every process."""
    if isinstance(operand, Ordered):
        return operand._numbers is not None
    return not isinstance(operand, set | frozenset) or _are_numbers(operand)


def _are_numbers(members: Iterable[object]) -> bool:
    """Return whether all members are hashed as numbers, as UUIDs, decimals and tuples of numbers are."""
    return all(
        _are_numbers(member)
        if isinstance(member, tuple)
        else isinstance(member, int | float | Decimal | UUID)
        for member in members
    )


def _reusable(members: Iterable[T]) -> Iterable[T]:
    return members if isinstance(members, Collection) else list(members)


def _remove_sorted(members: deque[Any], member: object) -> None:
    at = bisect_left(members, sort_key(member), key=sort_key)
    if at < len(members) and members[at] == member:
        del members[at]
    else:  # Equal values may have different keys, as when a dataclass leaves a field out of `==`.
        members.remove(member)
