"""Flows: pure functions that return a plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import unwrap
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar, Unpack, overload

from msgspec.structs import replace

from flowkit.definition.action import Action, is_async
from flowkit.definition.contract import Contract
from flowkit.definition.declaration import CommonOptions, Declaration, checked_duration, contract_of
from flowkit.definition.methods import DeclaredMethod, is_method
from flowkit.definition.nodes import Call, Node, Via, how_to_make_a_node, runtime_in_use
from flowkit.definition.references import Known, explain_misuse, fill
from flowkit.definition.scope import Scope, current_scope
from flowkit.definition.source_checks import check_argument
from flowkit.errors import DeclarationError, PlanError
from flowkit.values.numbers import checked_count
from flowkit.values.secret import without_secrets
from journal import Duration

P = ParamSpec("P")
Q = ParamSpec("Q")
S = TypeVar("S")
T = TypeVar("T")

FlowFakes: TypeAlias = Mapping[tuple[str, Callable[..., Any]], Action[..., Any]]
"""The one step that a test puts in place of a flow's plan, by the flow's name and body."""

flow_fakes: ContextVar[FlowFakes | None] = ContextVar("flowkit_flow_fakes", default=None)


class FlowOptions(CommonOptions, total=False):
    """The options of `@flow`."""

    idempotency_key: str | Callable[..., str]
    """A value, or a function of the flow's arguments. Starts with one key are one run."""
    max_rounds: int
    """The most rounds that a run which starts with this flow may have."""
    deadline: Duration
    """How long a run may take from its start, parked or not."""
    suspend_on_failure: bool
    """Park a run that fails, so that `resume` runs the failed step again."""
    model_invocable: bool
    """Whether it may be offered to a model as a tool. True unless stated."""


class Flow(Declaration[P, T]):
    """A named plan. Calling it splices its steps into the caller's."""

    def __init__(self, contract: Contract, fn: Callable[..., Any], **options: Unpack[FlowOptions]) -> None:
        super().__init__(contract, fn, options, FlowOptions.__annotations__)
        self.body = fn
        self._undecorated_body = unwrap(fn, stop=lambda wrapper: isinstance(wrapper, Declaration))
        self.idempotency_key = options.get("idempotency_key")
        self.max_rounds = options.get("max_rounds")
        self.deadline_ms = checked_duration(options.get("deadline"), "deadline")
        self.suspend_on_failure = options.get("suspend_on_failure", False)
        self.model_invocable = options.get("model_invocable", True)
        if self.max_rounds is not None:
            self.max_rounds = checked_count(self.max_rounds, "max_rounds")
        if callable(self.idempotency_key):
            contract.check_fit(self.idempotency_key, "the idempotency_key")
        elif not isinstance(self.idempotency_key, str | None):
            raise DeclarationError(
                f"{self.name}: idempotency_key is text or a function, not {self.idempotency_key!r}"
            )
        if is_async(fn):
            raise DeclarationError(
                f"{self.name} is async, and a flow only plans: use `def`, or @action to await steps"
            )

    @property
    def is_undone_with_parent(self) -> bool:
        """Whether a completed run's undos pass to its caller. With a key, others may have its result."""
        return self.idempotency_key is None

    if TYPE_CHECKING:  # On a method, the decorator gives a `DeclaredMethod`, which binds as this says.

        @overload
        def __get__(self: "Flow[Concatenate[S, Q], T]", instance: S, owner: type) -> "Flow[Q, T]": ...
        @overload
        def __get__(self, instance: object, owner: type) -> Self: ...
        def __get__(self, instance: object, owner: type) -> Any: ...

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> Node[T]:
        return Call(self, self.contract.bind(arguments, named), "inline")

    def child(self, *arguments: P.args, **named: P.kwargs) -> Node[T]:
        """Run it as a run of its own, and wait for its result. It is cancelled if the caller ends first."""
        return Call(self, self.contract.bind(arguments, named), "child")

    def detached(self, *arguments: P.args, **named: P.kwargs) -> Node[str]:
        """Start it as a run of its own, and give its id. It outlives a caller that is not cancelled."""
        return Call(self, self.contract.bind(arguments, named), "detached")

    def to(self, *arguments: P.args, **named: P.kwargs) -> Node[T]:
        """End this round, and go on as this flow. Earlier rounds are never replayed."""
        return Call(self, self.contract.bind(arguments, named), "handoff")

    def expand(self, planned: Mapping[str, Any], scope: Scope) -> Node[Any]:
        """Call the body, and return its plan."""
        fake = fakes.get((self.name, self.body)) if (fakes := flow_fakes.get()) else None
        arguments = self.contract.fresh({name: a for name, a in planned.items() if type(a) is Known})
        for name, argument in planned.items():
            if name not in arguments:
                check_argument(self._undecorated_body, name, argument)
                arguments[name] = fill(argument, lambda reference: reference)
        try:
            plan = without_secrets(self._call_body, fake or self.body, arguments, scope)
        except Exception as error:
            explain_misuse(error)
            raise
        if not isinstance(plan, Node):
            message = f"{self.name} returned {plan!r}: {how_to_make_a_node(plan)}"
            raise PlanError("invalid_continuation", message, self.site)
        return plan.use()

    def _call_body(self, body: Callable[..., Any], arguments: dict[str, Any], scope: Scope) -> object:
        runtime_in_use.set(None)
        current_scope.set(scope)
        return self.contract.invoke(body, arguments)


def call_with_rounds(flow: Flow[..., T], arguments: tuple[Any, ...], named: dict[str, Any]) -> Node[T]:
    """Plan a call of a flow that has rounds of its own: as a child, unless it is being given to an engine."""
    via: Via = "inline" if current_scope.get() is None else "child"
    return Call(flow, flow.contract.bind(arguments, named), via)


@overload
def flow(
    fn: Callable[P, Node[T]], /, *, name: str | None = None, **options: Unpack[FlowOptions]
) -> Flow[P, T]: ...
@overload
def flow(
    *, name: str | None = None, **options: Unpack[FlowOptions]
) -> Callable[[Callable[P, Node[T]]], Flow[P, T]]: ...
def flow(fn: Any = None, /, *, name: str | None = None, **options: Unpack[FlowOptions]) -> Any:
    """Declare a flow. The function is called whenever the plan is needed, so it must be pure.

    See `FlowOptions` for the options.
    """
    if fn is None:
        return lambda fn: flow(fn, name=name, **options)
    if is_method(fn):
        return DeclaredMethod(fn, flow(name=name, **options))
    return Flow(contract_of(name, fn), fn, **options)


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    """What a prompt flow asks of the host that runs it. The engine ignores all of it."""

    model: str | None = None
    effort: str | None = None
    flows: Sequence[str] = ()
    system: str | None = None
    chat: bool = False


class PromptFlow(Flow[P, T]):
    """A flow whose one step is a prompt. The host implements `action`, and renders `prompt` there."""

    def __init__(
        self,
        prompt: Callable[P, str],
        name: str | None,
        success: Any,
        host: HostSettings,
        options: FlowOptions,
    ) -> None:
        rendering = contract_of(name, prompt)

        def returning(name: str) -> Contract:
            parameters = rendering.signature.parameters
            return Contract(
                name,
                rendering.signature,
                lambda: {each: rendering.annotation_of(each) for each in parameters} | {"return": success},
            )

        shared: Any = {
            key: value
            for key, value in options.items()
            if key in ("version", "capabilities", "effects", "raises")
        }
        effects = options.get("effects")
        tier = (effects and effects.tier) or "irreversible"
        if effects:  # The flow's envelope must allow its own step.
            options = options | {"effects": replace(effects, tier=tier)}
        self.prompt = prompt
        self.host = host
        self.action: Action[P, T] = Action(returning(f"{rendering.name}/prompt"), None, tier=tier, **shared)
        super().__init__(returning(rendering.name), prompt, **options)
        self.body = self.action

    def reaches(self) -> Iterator[Declaration[..., Any]]:
        """Yield the prompt's action."""
        yield self.action


def prompt_flow(
    *,
    success: type[T],
    name: str | None = None,
    model: str | None = None,
    effort: str | None = None,
    flows: Sequence[str] = (),
    system: str | None = None,
    chat: bool = False,
    **options: Unpack[FlowOptions],
) -> Callable[[Callable[P, str]], PromptFlow[P, T]]:
    """Declare a flow by a function that renders its prompt. Planning and replay never call it."""
    host = HostSettings(model=model, effort=effort, flows=tuple(flows), system=system, chat=chat)
    return lambda prompt: PromptFlow(prompt, name, success, host, options)
