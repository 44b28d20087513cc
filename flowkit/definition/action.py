"""Actions: the steps that do the work, each recorded once it has settled."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    Unpack,
    get_args,
    overload,
)

from msgspec.structs import replace

from flowkit.authority.effects import Tier
from flowkit.definition.callbacks import closure_of
from flowkit.definition.contract import Contract
from flowkit.definition.declaration import CommonOptions, Declaration, checked_duration, contract_of
from flowkit.definition.methods import DeclaredMethod, is_method
from flowkit.definition.nodes import Call, Node
from flowkit.definition.runtime import is_step_process
from flowkit.errors import DeclarationError, PlanError
from flowkit.retry import RetryPolicy
from journal import Duration

if TYPE_CHECKING:  # Importing the workspace would add a tenth to the time of `import flowkit`.
    from flowkit.workspace.declarations import CachePolicy, Files

P = ParamSpec("P")
Q = ParamSpec("Q")
S = TypeVar("S")
T = TypeVar("T")


class ActionOptions(CommonOptions, total=False):
    """The options of `@action`."""

    tier: Tier
    """`sealed` (the default) may be rerun freely, `compensable` after restoring the workspace, and
    `irreversible` only under an idempotency key."""
    retry: RetryPolicy
    interrupt_retry: RetryPolicy
    """Reruns the code after an `InfraInterrupt`, within the same attempt."""
    timeout: Duration
    """The longest that one attempt may run."""
    idempotency_key: str | Mapping[str, Any] | Callable[..., str | Mapping[str, Any]]
    """A value, or a function of the action's arguments."""
    cache: "bool | CachePolicy"
    """Reuse a result across runs."""
    files: "Files | Callable[..., Files]"
    """What it reads and writes in the workspace: a value, or a function of the action's arguments."""
    transactional: bool
    """Run it inside the transaction that records its result, which it reaches as `step().tx`."""
    process: bool
    """Run it in a process of its own, which can use another core, be killed, and crash alone."""


class Action(Declaration[P, T]):
    """A named step with types on either side. Its code may come with it, or be given to an engine."""

    def __init__(
        self, contract: Contract, fn: Callable[..., Any] | None, **options: Unpack[ActionOptions]
    ) -> None:
        super().__init__(contract, fn, options, ActionOptions.__annotations__)
        self._describe_as_function(self)
        self.tier: Tier = options.get("tier") or (self.effects and self.effects.tier) or "sealed"
        self.retry = options.get("retry")
        self.interrupt_retry = options.get("interrupt_retry")
        self.timeout_ms = checked_duration(options.get("timeout"), "timeout")
        self.idempotency_key = options.get("idempotency_key")
        self.cache = options.get("cache", False)
        self.files = options.get("files")
        self.transactional = options.get("transactional", False)
        self.process = options.get("process", False)
        if fault := self._option_fault():
            raise DeclarationError(f"{self.name}: {fault}")
        if self.process and fn is not None:
            self._check_portable(fn)
        for what, function in (("the idempotency_key", self.idempotency_key), ("the files", self.files)):
            if callable(function):
                contract.check_fit(function, what)
        if self.effects and self.tier != "sealed":  # An envelope around it must allow its real tier.
            self.effects = replace(self.effects, tier=self.tier)

    @staticmethod
    def declare(
        name: str,
        *,
        payload: Mapping[str, Any] | None = None,
        success: Any = None,
        **options: Unpack[ActionOptions],
    ) -> "Action[..., Any]":
        """Declare an action without code. `payload` maps each parameter's name to its type."""
        if not isinstance(payload, Mapping | None):
            raise DeclarationError(f"the payload of {name} maps names to types, as in {{'url': str}}")
        return Action(Contract.of_fields(name, payload or {}, success), None, **options)

    if TYPE_CHECKING:  # On a method, the decorator gives a `DeclaredMethod`, which binds as this says.

        @overload
        def __get__(self: "Action[Concatenate[S, Q], T]", instance: S, owner: type) -> "Action[Q, T]": ...
        @overload
        def __get__(self, instance: object, owner: type) -> Self: ...
        def __get__(self, instance: object, owner: type) -> Any: ...

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> Node[T]:
        return Call(self, self.contract.bind(arguments, named), "step")

    @property
    def fn(self) -> Callable[P, Any]:
        """The bare function, for tests."""
        if self.code is None:
            raise DeclarationError(f"{self.name} is declared without code")
        return self.code

    def as_tool(self) -> Callable[P, Coroutine[Any, Any, T]]:
        """Return an async function that awaits this action, for a framework that takes only functions."""

        async def tool(*arguments: P.args, **named: P.kwargs) -> T:
            return await self(*arguments, **named)

        self._describe_as_function(tool)
        vars(tool)["action"] = self
        return tool

    def _describe_as_function(self, function: Any) -> None:
        """Set what a framework reads of a tool, to describe it to a model."""
        contract = self.contract
        function.__name__ = function.__qualname__ = self.name
        function.__doc__, function.__signature__ = self.description, contract.signature
        try:
            function.__annotations__ = {
                name: contract.annotation_of(name) for name in (*contract.signature.parameters, "return")
            }
        except DeclarationError:  # They name a class that is not defined yet.
            given = contract.signature.parameters.items()
            function.__annotations__ = {name: each.annotation for name, each in given}
            vars(function)["__globals__"] = getattr(self.code, "__globals__", {})

    def implement(
        self, fn: Callable[P, T] | Callable[P, Awaitable[T]], *, override: bool = False
    ) -> "Implementation":
        """Attach code, for `Engine(implementations=[...])`. To replace other code, say `override=True`."""
        if not callable(fn) or isinstance(fn, Declaration):
            raise DeclarationError(f"{fn!r} cannot implement {self.name}: give a plain function")
        if self.transactional and is_async(fn):
            raise DeclarationError(f"{self.name} is transactional, so its code must be synchronous")
        self.contract.check_fit(fn, "the implementation")
        return Implementation(self, fn, override)

    def _check_portable(self, fn: Callable[..., Any]) -> None:
        """Refuse what can be known this early: the classes that it names, and what its code is bound to."""
        from flowkit.definition.portable import Packer  # Most programs never pay for pickle.

        parts = [*_bound_by(fn), self.raises]
        with suppress(DeclarationError):  # They name a class that is not defined yet.
            for name in (*self.contract.signature.parameters, "return"):
                parts += _classes_in(self.contract.annotation_of(name))
        try:
            if not is_step_process():
                Packer().pack(parts, self.name)
        except PlanError as error:
            raise DeclarationError(str(error)) from None

    def _more_identity(self) -> list[object]:
        return [self.tier, None if callable(self.files) else self.files]

    def _option_fault(self) -> str | None:
        if self.tier not in get_args(Tier):
            return f"tier is one of {', '.join(get_args(Tier))}, not {self.tier!r}"
        if not all(isinstance(policy, RetryPolicy | None) for policy in (self.retry, self.interrupt_retry)):
            return "retry takes a policy, as in RetryPolicy(max_attempts=3)"
        if self.effects and self.effects.tier not in (None, self.tier):
            return f"its tier is {self.tier}, and that of its effects {self.effects.tier}: state just one"
        if not isinstance(self.cache, bool) and not hasattr(self.cache, "is_fresh"):
            return f"cache is True or a CachePolicy(...), not {self.cache!r}"
        if not (isinstance(self.idempotency_key, str | Mapping | None) or callable(self.idempotency_key)):
            return f"idempotency_key is text, a dict or a function, not {self.idempotency_key!r}"
        if not (self.files is None or callable(self.files) or hasattr(self.files, "read_set")):
            return f"files is a Files(reads=..., writes=...) or a function that gives one, not {self.files!r}"
        if self.cache and self.tier != "sealed":
            return f"only a sealed action can be cached, and this one is {self.tier}"
        if inspect.isgeneratorfunction(self.code) or inspect.isasyncgenfunction(self.code):
            return "an action returns one value: return a list, or report along the way with step().emit"
        if not isinstance(self.process, bool):
            return f"process is True or False, not {self.process!r}: `Engine(processes=)` says how many"
        if self.transactional:
            if self.process:
                return "a transactional action uses the worker's transaction, so it cannot have process=True"
            if is_async(self.code):
                return "a transactional action holds the write lock, so it must be synchronous"
            if self.timeout_ms or self.cache or self.files or self.limits:
                return "a transactional action takes no timeout, cache, files, concurrency or rate"
        return None


def _bound_by(code: Any) -> Iterator[object]:
    while isinstance(code, partial):
        yield code.args, code.keywords
        code = code.func
    if isinstance(code, MethodType):
        yield code.__self__
    elif isinstance(code, FunctionType) and "<locals>" in code.__qualname__:
        yield closure_of(code)


def _classes_in(annotation: object) -> Iterator[type]:
    if isinstance(annotation, type):
        yield annotation
    for inner in get_args(annotation):
        yield from _classes_in(inner)


@dataclass(frozen=True)
class Implementation:
    """Code for an action."""

    action: Action[..., Any]
    fn: Callable[..., Any]
    override: bool


class Fake(Implementation):
    """A test's code for an action. It runs in the test's process even with `process=True`."""


def is_async(fn: object) -> bool:
    """Whether a function, or a callable object, must be awaited."""
    if type(fn) is FunctionType and not fn.__dict__:  # Each step asks, and nearly always of one of these.
        return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Awaitable[T]], /) -> Action[P, T]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Action[P, T]: ...


@overload
def action(
    fn: Callable[P, Awaitable[T]], /, *, name: str | None = None, **options: Unpack[ActionOptions]
) -> Action[P, T]: ...
@overload
def action(
    fn: Callable[P, T], /, *, name: str | None = None, **options: Unpack[ActionOptions]
) -> Action[P, T]: ...
@overload
def action(*, name: str | None = None, **options: Unpack[ActionOptions]) -> _Decorator: ...
def action(fn: Any = None, /, *, name: str | None = None, **options: Unpack[ActionOptions]) -> Any:
    """Declare an action, with this function, synchronous or not, as its code.

    Its annotations say how its arguments and its result are stored. See `ActionOptions` for the options.
    """
    if fn is None:
        return lambda fn: action(fn, name=name, **options)
    if is_method(fn):
        return DeclaredMethod(fn, action(name=name, **options))
    return Action(contract_of(name, fn), fn, **options)
