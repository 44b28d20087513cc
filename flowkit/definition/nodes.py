"""Nodes: the pieces of a plan. Making one runs nothing.

Nodes form a graph by identity: one that several others read runs once.
"""

import sys
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Protocol, TypeVar, overload

from flowkit.definition.declaration import Declaration
from flowkit.definition.discards import result_is_discarded
from flowkit.definition.references import NodeBase, Reference, Template, freeze
from flowkit.definition.runtime import step_in_progress
from flowkit.definition.scope import current_scope
from flowkit.definition.source_checks import check_argument, check_output
from flowkit.errors import PlanError
from flowkit.sites import caller_site
from flowkit.values.numbers import is_count
from journal import Duration
from journal.common.cleanup import cleanup_manager
from journal.common.durations import LONGEST_SECONDS, checked_seconds

T = TypeVar("T", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
E = TypeVar("E", bound=Exception)

DISCARDED = "the answer of {} is never read, so a no would go on like a yes: use `.branch`, or `if await ...`"

_NOT_A_RESULT = (
    "{!r} is a plan, not its result: in a flow use its `.output`, `.map` or `each`, in an action await it, "
    "and elsewhere give it to `engine.run`"
)


if TYPE_CHECKING:
    _Coroutine = Coroutine[Any, Any, T]
else:  # Its methods alone make a node a coroutine. The abstract class would slow every `isinstance`.
    _Coroutine = Generic


class Node(NodeBase, _Coroutine[T]):
    """A piece of work that will give a `T`. Return it from a flow, or await it in an action."""

    __slots__ = ("_tasks", "reads", "scope")
    _tasks: "dict[object, Generator[Any, None, T]]"

    def __init__(self, *frozen: object) -> None:
        self.site = caller_site()
        self.scope = current_scope.get()
        self.reads: tuple[Node[Any], ...] = tuple(dict.fromkeys(_nodes_read_by(frozen)))
        """The nodes whose outputs it reads."""
        if self.scope is not None:
            self.scope.unused[self] = None

    @property
    def output(self) -> T:
        """A reference to the result, to pass to other nodes. It is typed `T`, but holds no value."""
        check_output(self, sys._getframe(1))
        return Reference(self)  # type: ignore[return-value]  # `cast` is a call, which every step pays for.

    def then(self, following: "Node[U] | Callable[[T], Node[U]]") -> "Node[U]":
        """Start `following` only after this has succeeded, and give its result."""
        return Then(self.use(), continuation(following, Reference(self), ".then"))

    def map(self, function: Callable[[T], U]) -> "Node[U]":
        """Apply a pure function to the real result. It is not recorded, and runs on every replay."""
        return Compute(function, [self.output], {})

    def branch(
        self,
        predicate: Callable[[T], object],
        *,
        then: "Node[U] | Callable[[T], Node[U]]",
        otherwise: "Node[V] | Callable[[T], Node[V]]",
    ) -> "Node[U | V]":
        """Run one of two arms, by what a pure `predicate` says of the real result."""
        arms = continuation(then, self.output, "then="), continuation(otherwise, self.output, "otherwise=")
        return Branch(self.use(), checked_callback(predicate), arms)

    @overload
    def catch(self, errors: type[E], handler: "Node[U] | Callable[[E], Node[U]]") -> "Node[T | U]": ...
    @overload
    def catch(
        self, errors: tuple[type[E], ...], handler: "Node[U] | Callable[[E], Node[U]]"
    ) -> "Node[T | U]": ...
    def catch(self, errors: Any, handler: Any) -> "Node[Any]":
        """If this fails with one of `errors`, run the handler's node instead. Defects pass through."""
        classes = errors if isinstance(errors, tuple) else (errors,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in classes):
            message = f".catch takes an exception class first, not {errors!r}"
            raise PlanError("invalid_continuation", message, caller_site())
        return Catch(self.use(), classes, continuation(handler, Caught(self).use().output, ".catch"))

    def undo(self, handler: "Node[Any] | Callable[[T], Node[Any]]") -> "Node[T]":
        """Once this has succeeded, run the handler's calls should the run fail, expire or be cancelled."""
        return Undo(self.use(), _undo_calls(continuation(handler, self.output, ".undo")))

    def priority(self, level: int) -> "Node[T]":
        """Start these steps before those of a lower level, when they compete. It changes no key."""
        if not isinstance(level, int) or not is_count(abs(level) + 1) or isinstance(level, bool):
            raise PlanError("invalid_priority", f"a priority is a whole number, not {level!r}", caller_site())
        return Prioritized(self.use(), level)

    def key(self, text: str) -> "Node[T]":
        """Match this call to its record by `text`, and not by its arguments, which may then change."""
        if not isinstance(self, Call) or self.via in ("inline", "handoff"):
            message = f"{self!r} is not one step: put `.key(...)` straight after each call that needs one"
            raise PlanError("invalid_key", message, caller_site())
        if not isinstance(text, str) or not text:
            hint = ": in an `each`, one serves every item" if isinstance(text, Reference) else ""
            raise PlanError(
                "invalid_key",
                f"a key is text that is known while planning, not {text!r}{hint}",
                caller_site(),
            )
        if self.own_key not in ("", text):
            message = f"{self!r} is one step, and has the key {self.own_key!r}: call it again for another"
            raise PlanError("invalid_key", message, caller_site())
        self.own_key = freeze(text)  # A second node would be a second step, for whoever holds this one.
        return self

    def timeout(self, duration: Duration) -> "Node[T]":
        """Fail with `NodeTimeout` unless this settles in time. The time runs while the run is parked, too."""
        try:
            seconds = checked_seconds(duration, "a timeout", zero=True, below=LONGEST_SECONDS / 2)
        except ValueError as error:
            raise PlanError("invalid_deadline", str(error), caller_site()) from None
        return Timeout(self.use(), seconds)

    def run(self) -> T:
        """Inside a synchronous action, run this as a recorded step and return its result."""
        self._refuse_discarded_answer()
        return _runtime_for(self).run(self.use())

    def __await__(self) -> Generator[Any, None, T]:
        self._refuse_discarded_answer()
        return _runtime_for(self).arun(self.use()).__await__()

    def send(self, value: Any, /) -> Any:
        """Part of being a coroutine, so that `asyncio.create_task` and task groups take a node."""
        return self._resume(lambda awaiting: awaiting.send(value))

    def throw(self, *error: Any) -> Any:
        """See `send`."""
        return self._resume(lambda awaiting: awaiting.throw(*error))

    def close(self) -> None:
        """See `send`."""
        self.use()

    def use(self) -> "Node[T]":
        """Note that something has taken this node, so that it is not reported as unused."""
        if self.scope is not None:
            self.scope.unused.pop(self, None)
        return self

    def inner_nodes(self) -> Iterator["Node[Any]"]:
        """Yield the nodes that this one reads, or is made of."""
        yield from self.reads
        for part in (getattr(self, name) for name in type(self).__slots__):
            for member in part if type(part) in (list, tuple) else (part,):
                if isinstance(member, Node):
                    yield member

    def __bool__(self) -> NoReturn:
        message = f"{self!r} is a plan, not its result: use `.branch` in a flow, or await it in an action"
        raise PlanError("node_as_value", message, caller_site())

    def __format__(self, spec: str) -> NoReturn:
        self.__bool__()

    if not TYPE_CHECKING:  # Otherwise a type checker would accept it.

        def __getitem__(self, key: object) -> NoReturn:
            fix = f"write `.output[{key!r}]`, or loop with `each(node.output, function)`"
            message = f"{self!r} is a plan, not its result: {fix}"
            raise PlanError("node_as_value", message, caller_site())

        def _refuse_as_value(self, *_: object) -> NoReturn:
            raise PlanError("node_as_value", _NOT_A_RESULT.format(self), caller_site())

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_as_value
        __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = __len__ = _refuse_as_value

        @property
        def result(self) -> NoReturn:
            """Explain to someone who takes a node for a future that it has no result."""
            raise AttributeError(_NOT_A_RESULT.format(self))

    def __repr__(self) -> str:
        return f"<node {self.name}>"

    def _resume(self, move: Callable[[Generator[Any, None, T]], Any]) -> Any:
        from asyncio import current_task  # Declaring flows does not pay for asyncio.

        task, self._tasks = current_task(), getattr(self, "_tasks", {})  # Several tasks may run one node.
        awaiting = self._tasks.pop(task, None) or _runtime_for(self).arun(self.use()).__await__()
        waits_for = move(awaiting)
        self._tasks[task] = awaiting
        return waits_for

    def _refuse_discarded_answer(self) -> None:
        if (question := _must_use_call_in(self)) is not None and result_is_discarded(sys._getframe(2)):
            raise PlanError("discarded_answer", DISCARDED.format(question.name), question.site)


class FlowRuntime(Protocol):
    """Whatever gives `await node` and `node.run()` their meaning: an engine, or a test's fixture."""

    def run(self, node: Node[T], /) -> T:
        """Return the result of a node, for `node.run()`."""

    def arun(self, node: Node[T], /) -> Coroutine[Any, Any, T]:
        """Give the result of a node, for `await node`."""


runtime_in_use: ContextVar[FlowRuntime | None] = ContextVar("flowkit_runtime", default=None)


@cleanup_manager
def use_runtime(runtime: FlowRuntime) -> Iterator[None]:
    """Let `runtime` run the nodes that are awaited in the block, as when a test calls an action's `.fn`."""
    token = runtime_in_use.set(runtime)
    try:
        yield
    finally:
        runtime_in_use.reset(token)


def _runtime_for(node: Node[Any]) -> FlowRuntime:
    if (runtime := runtime_in_use.get()) is not None:
        return runtime
    if step_in_progress.get() is not None and current_scope.get() is None:
        message = (
            f"a transactional action runs no nodes: run {node.name} before or after it, from its caller. "
            "In a test with a `FakeStep`, give nodes their results with `use_runtime`"
        )
    else:
        message = (
            f"{node.name} can be awaited or run only inside an action: "
            "in a flow use its `.output`, and elsewhere give it to `engine.run`"
        )
    raise PlanError("outside_step", message, caller_site())


def _nodes_read_by(frozen: Iterable[object]) -> Iterator[Node[Any]]:
    """Yield each node to whose output these values refer, and mark it as used."""
    for value in frozen:
        if type(value) is Reference and isinstance(value.__node__, Node):
            yield value.__node__.use()
        elif type(value) is Template:
            yield from _nodes_read_by(value.parts)


def _must_use_call_in(node: Node[Any]) -> "Call[Any] | None":
    """Return a call whose result must be used, if a node's result is that result or a collection of them."""
    while isinstance(node, Then | Each | Timeout):
        node = node.following if isinstance(node, Then) else node.body
    for member in node.members if isinstance(node, Gather | Join) else (node,):
        if isinstance(member, Call) and member.target.must_use:
            return member
    return None


def continuation(arm: object, reference: object, where: str) -> Node[Any]:
    """Return a node given directly, or by a function of a reference, which is called once, now."""
    node = arm
    if callable(arm) and not isinstance(arm, Node | Reference):
        check_argument(arm, 0, reference)
        node = arm(reference)
    if not isinstance(node, Node):
        message = f"{where} needs a node, not {node!r}: {how_to_make_a_node(node)}"
        raise PlanError("invalid_continuation", message, caller_site())
    return node.use()


def how_to_make_a_node(given: object) -> str:
    """Say what to write, when this was given in place of a node."""
    if isinstance(given, Reference):
        return "drop `.output`"
    members = given.values() if isinstance(given, dict) else given if isinstance(given, list | tuple) else ()
    if any(isinstance(member, Node) for member in members):
        return "join them with `gather(...)`"
    return "wrap a plain value in `done(...)`"


def checked_callback(function: object) -> Callable[..., Any]:
    """Return a function that a plan may call on real values, or raise `PlanError`."""
    if isinstance(function, Node | Reference) or not callable(function):
        raise PlanError("invalid_continuation", f"expected a function, not {function!r}", caller_site())
    if hasattr(function, "contract"):
        message = f"{function!r} plans a step, and this takes a pure function: use `.then(...)`"
        raise PlanError("invalid_continuation", message, caller_site())
    if iscoroutinefunction(function):
        message = "this takes a pure function, which cannot be async: make it an @action, and use `.then`"
        raise PlanError("invalid_continuation", message, caller_site())
    return function


Via = Literal["step", "inline", "child", "detached", "handoff"]
"""How a call runs: as a step, as part of its caller's plan, as another run, or as the next round."""


class Call(Node[T]):
    """A call of an action or a flow. Each argument is `Known`, a `Reference` or a `Template`."""

    __slots__ = ("arguments", "own_key", "target", "via")
    own_key: str
    kind = "call"

    def __init__(self, target: Declaration[..., Any], arguments: dict[str, Any], via: Via) -> None:
        super().__init__(*arguments.values())
        self.target = target
        self.arguments = arguments
        self.via = via
        self.own_key = ""

    @property
    def name(self) -> str:
        """The name of what it calls."""
        return self.target.name


class Done(Node[T]):
    __slots__ = ("value",)
    kind = "done"

    def __init__(self, value: object) -> None:
        self.value = freeze(value)
        super().__init__(self.value)


class Fail(Done[Any]):
    __slots__ = ()
    kind = "fail"


class Compute(Node[T]):
    __slots__ = ("arguments", "function", "named")
    kind = "compute"

    def __init__(self, function: object, arguments: Iterable[object], named: Mapping[str, object]) -> None:
        self.function = checked_callback(function)
        self.arguments = [freeze(argument) for argument in arguments]
        self.named = {name: freeze(argument) for name, argument in sorted(named.items())}
        super().__init__(*self.arguments, *self.named.values())


class Then(Node[T]):
    __slots__ = ("first", "following")
    kind = "then"

    def __init__(self, first: Node[Any], following: Node[T]) -> None:
        super().__init__()
        self.first = first
        self.following = following


class Branch(Node[T]):
    __slots__ = ("arms", "predicate", "source")
    kind = "branch"

    def __init__(
        self, source: Node[Any], predicate: Callable[[Any], object], arms: Sequence[Node[T]]
    ) -> None:
        super().__init__()
        self.source = source
        self.predicate = predicate
        self.arms = arms


class Catch(Node[T]):
    __slots__ = ("body", "errors", "handler")
    kind = "catch"

    def __init__(self, body: Node[Any], errors: tuple[type[Exception], ...], handler: Node[Any]) -> None:
        super().__init__()
        self.body = body
        self.errors = errors
        self.handler = handler


class Caught(Node[Exception]):
    """Stands for the error of `body`, in the handler that catches it."""

    __slots__ = ("body",)
    kind = "error"

    def __init__(self, body: Node[Any]) -> None:
        super().__init__()
        self.body = body


class Gather(Node[T]):
    """Runs its members at once. `pack` makes the result out of theirs."""

    __slots__ = ("members", "names", "pack")
    kind = "gather"

    def __init__(self, members: Sequence[Node[Any]], pack: type, names: Sequence[str] = ()) -> None:
        super().__init__()
        self.members = members
        self.pack = pack
        self.names = names


class Join(Node[T]):
    """Runs its members at once, until enough have settled. Which did is recorded."""

    __slots__ = ("members", "names", "needed", "rule")
    kind = "join"

    def __init__(
        self, rule: str, members: Sequence[Node[Any]], needed: int = 1, names: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.rule = rule
        self.members = members
        self.needed = needed
        self.names = names

    @property
    def name(self) -> str:
        return self.rule


class Item(Node[Any]):
    """Stands for the item, in the body of a fan-out."""

    __slots__ = ()
    kind = "item"


class Each(Node[T]):
    __slots__ = ("body", "collects", "concurrency", "item", "items")
    kind = "each"

    def __init__(
        self, items: object, item: Item, body: Node[Any], concurrency: int | None, collects: bool
    ) -> None:
        super().__init__(items)
        self.items = items
        self.item = item
        self.body = body
        self.concurrency = concurrency
        self.collects = collects


class Undo(Node[T]):
    __slots__ = ("body", "calls")
    kind = "undo"

    def __init__(self, body: Node[T], calls: list[Call[Any]]) -> None:
        super().__init__(*(argument for call in calls for argument in call.arguments.values()))
        if any(call is read for call in calls for read in self.reads):
            raise _invalid_undo()
        self.body = body
        self.calls = calls


class Prioritized(Node[T]):
    __slots__ = ("body", "level")
    kind = "priority"

    def __init__(self, body: Node[T], level: int) -> None:
        super().__init__()
        self.body = body
        self.level = level


class Timeout(Node[T]):
    __slots__ = ("body", "seconds")
    kind = "timeout"

    def __init__(self, body: Node[T], seconds: float) -> None:
        super().__init__()
        self.body = body
        self.seconds = seconds


def _undo_calls(arm: Node[Any]) -> list[Call[Any]]:
    """Flatten an undo into calls, which can be recorded and then made without their plan."""
    calls: list[Call[Any]] = []
    pending = [arm]
    while pending:
        match pending.pop():
            case Call(via="step" | "inline") as call if not call.target.built_in:
                calls.append(call)
            case Then() as sequence:
                pending += sequence.following, sequence.first
            case Gather() as group:
                pending += reversed(group.members)
            case _:
                raise _invalid_undo()
    return calls


def _invalid_undo() -> PlanError:
    message = "an undo is one call, or independent calls joined by `.then`: put anything more in a @flow"
    return PlanError("invalid_undo", message, caller_site())
