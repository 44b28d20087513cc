"""Actions: the steps that do the work, each recorded once it has settled."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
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
from flowkit.definition.contract import Contract
from flowkit.definition.declaration import CommonOptions, Declaration, checked_duration, contract_of
from flowkit.definition.methods import DeclaredMethod, is_method
from flowkit.definition.nodes import Call, Node
from flowkit.errors import DeclarationError
from flowkit.retry import RetryPolicy
from flowkit.values.numbers import is_count
from journal import Duration
from journal.common.durations import checked_milliseconds

if TYPE_CHECKING:  # Importing the workspace would add a tenth to the time of `import flowkit`.
    from flowkit.workspace.declarations import CachePolicy, Files

P = ParamSpec("P")
Q = ParamSpec("Q")
S = TypeVar("S")
T = TypeVar("T")

MAX_RATE_STARTS = 10_000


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
    concurrency: int
    """The most that may run at once, across all runs and workers."""
    rate: tuple[int, Duration]
    """The most that may start in any period, across all runs and workers: `(10, 60)` is ten a minute."""
    transactional: bool
    """Run it inside the transaction that records its result, which it reaches as `step().tx`."""


class Action(Declaration[P, T]):
    """A named step with types on either side. Its code may come with it, or be given to an engine."""

    def __init__(
        self, contract: Contract, fn: Callable[..., Any] | None, **options: Unpack[ActionOptions]
    ) -> None:
        super().__init__(contract, fn, options, ActionOptions.__annotations__)
        self.tier: Tier = options.get("tier") or (self.effects and self.effects.tier) or "sealed"
        self.retry = options.get("retry")
        self.interrupt_retry = options.get("interrupt_retry")
        self.timeout_ms = checked_duration(options.get("timeout"), "timeout")
        self.idempotency_key = options.get("idempotency_key")
        self.cache = options.get("cache", False)
        self.files = options.get("files")
        self.concurrency = options.get("concurrency")
        self.rate = _checked_rate(self.name, options.get("rate"))
        self.transactional = options.get("transactional", False)
        if fault := self._option_fault():
            raise DeclarationError(f"{self.name}: {fault}")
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

    def _more_identity(self) -> list[object]:
        return [self.tier, None if callable(self.files) else self.files]

    def _option_fault(self) -> str | None:
        if self.tier not in get_args(Tier):
            return f"tier is one of {', '.join(get_args(Tier))}, not {self.tier!r}"
        if not all(isinstance(policy, RetryPolicy | None) for policy in (self.retry, self.interrupt_retry)):
            return "retry takes a policy, as in RetryPolicy(max_attempts=3)"
        if self.concurrency is not None and not is_count(self.concurrency):
            return f"concurrency is a whole number from 1, not {self.concurrency!r}"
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
        if self.transactional:
            if is_async(self.code):
                return "a transactional action holds the write lock, so it must be synchronous"
            if self.timeout_ms or self.cache or self.files or self.concurrency or self.rate:
                return "a transactional action takes no timeout, cache, files, concurrency or rate"
        return None


def _checked_rate(name: str, rate: tuple[int, Duration] | None) -> tuple[int, int] | None:
    """Return a rate with its period in milliseconds."""
    match rate:
        case None:
            return None
        case (starts, period) if is_count(starts, MAX_RATE_STARTS) and period is not None:
            return starts, checked_milliseconds(period, "the period of a rate")
    raise DeclarationError(
        f"{name}: a rate is 1 to {MAX_RATE_STARTS:,} starts and their period, as in (10, 60), not {rate!r}"
    )


@dataclass(frozen=True)
class Implementation:
    """Code for an action."""

    action: Action[..., Any]
    fn: Callable[..., Any]
    override: bool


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
