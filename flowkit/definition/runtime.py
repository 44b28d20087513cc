"""The port between authored code and whatever runs it: an engine, or a test's fixture."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from flowkit.definition.scope import current_scope
from flowkit.errors import FlowError, PlanError
from flowkit.sites import caller_site

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from flowkit.definition.nodes import Node
    from flowkit.workspace.fs import FileSystem
    from flowkit.workspace.http import Http
    from flowkit.workspace.jj import Jj
    from flowkit.workspace.spawn import Spawner
    from journal import Journal, WriteTransaction

T = TypeVar("T")


class FlowRuntime(Protocol):
    """Whatever gives `await node` and `node.run()` their meaning."""

    def run(self, node: "Node[T]", /) -> T:
        """Return the result of a node, for `node.run()`."""

    def arun(self, node: "Node[T]", /) -> Coroutine[Any, Any, T]:
        """Give the result of a node, for `await node`."""


class Step(Protocol):
    """The attempt that is running, as its implementation sees it."""

    @property
    def run_id(self) -> str:
        """The id of the step's run."""

    @property
    def round(self) -> int:
        """Which round of the run this is, from 0."""

    @property
    def address(self) -> str:
        """What identifies the step within its round."""

    @property
    def attempt(self) -> int:
        """Counts from 1, across restarts."""

    @property
    def idempotency_key(self) -> str:
        """The declared key, or else one unique to this step. Every attempt gets the same."""

    @property
    def started_at(self) -> int:
        """When the step was first started, in milliseconds on the engine's clock."""

    @property
    def interrupted(self) -> bool:
        """Whether the engine wants the attempt to end. Long synchronous code should look now and then."""

    @property
    def waited(self) -> bool:
        """In a transactional action, whether an earlier call of this attempt raised `Suspend`."""

    @property
    def woken(self) -> bool:
        """In a transactional action that raised `Suspend`, whether its topic has been woken since."""

    @property
    def tx(self) -> "WriteTransaction":
        """In a transactional action, the transaction that will also record its result."""

    @property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger, bound to the run, the step and the attempt."""

    @property
    def fs(self) -> "FileSystem":
        """Files, within the step's capabilities."""

    @property
    def spawn(self) -> "Spawner":
        """Programs, within the step's capabilities."""

    @property
    def http(self) -> "Http":
        """HTTP requests, within the step's capabilities."""

    @property
    def jj(self) -> "Jj":
        """The workspace's Jujutsu repository, within the step's capabilities."""

    def after_commit(self, function: "Callable[[Journal], object]") -> None:
        """In a transactional action, call a function in a thread once what it has appended is durable.

        The run goes on meanwhile. It is called at most once, since a crash may come first, and its error
        is only logged.
        """

    def emit(self, progress: object) -> None:
        """Record progress for those who follow the run. Of reports in quick succession, the last is kept."""

    def require(self, operation: str, resource: str) -> None:
        """Raise `CapabilityDenied` unless the step may do this. It guards services of your own."""

    def resource(self, kind: Callable[..., T]) -> T:  # To mypy, a protocol is no `type[T]`.
        """Return the object of this class, or runtime-checkable protocol, from `Engine(resources=[...])`."""


class Suspend(FlowError):
    """Raise this in a transactional action to wait, keeping what it has appended.

    The action is called again when `topic` is woken, or at the time `until`, whichever is first.
    Waiting costs no attempt, and the run parks once it has nothing else to do.
    """

    code = "suspend"

    def __init__(
        self, reason: str, *, topic: str | None = None, until: int | None = None, detail: str = ""
    ) -> None:
        super().__init__(f"only an action declared with transactional=True may suspend ({reason})")
        self.reason, self.topic, self.until, self.detail = reason, topic, until, detail


class FailAfterAppending(Exception):
    """Fails a transactional action with `error`, and yet keeps what it has appended."""

    def __init__(self, error: Exception) -> None:
        self.error = error


runtime_in_use: ContextVar[FlowRuntime | None] = ContextVar("flowkit_runtime", default=None)
step_in_progress: ContextVar[Step | None] = ContextVar("flowkit_step", default=None)


def step() -> Step:
    """Return the attempt that is running. Only an action's implementation may call this."""
    running = step_in_progress.get()
    if running is None:
        raise PlanError(
            "outside_step", "step() works only inside an action that an engine is running", caller_site()
        )
    return running


@contextmanager
def use_runtime(runtime: FlowRuntime) -> Iterator[None]:
    """Let `runtime` run the nodes that are awaited in the block, as when a test calls an action's `.fn`."""
    token = runtime_in_use.set(runtime)
    try:
        yield
    finally:
        runtime_in_use.reset(token)


def current_runtime(node: "Node[Any]") -> FlowRuntime:
    runtime = runtime_in_use.get()
    if runtime is None and step_in_progress.get() is not None and current_scope.get() is None:
        message = f"a transactional action runs no nodes: run {node.name} before or after it, from its caller"
        raise PlanError("outside_step", message, caller_site())
    if runtime is None:
        message = (
            f"{node.name} can be awaited or run only inside an action: "
            "in a flow use its `.output`, and elsewhere give it to `engine.run`"
        )
        raise PlanError("outside_step", message, caller_site())
    return runtime
