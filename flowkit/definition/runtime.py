"""What an action's code sees of the attempt that is running it, through `step()`."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol, TypeVar

from flowkit.errors import FlowError, PlanError
from flowkit.sites import caller_site
from journal import Journal, WriteTransaction

if TYPE_CHECKING:  # These are slow to import, and most programs use few of them.
    from structlog.typing import FilteringBoundLogger

    from flowkit.workspace.fs import FileSystem
    from flowkit.workspace.http import Http
    from flowkit.workspace.jj import Jj
    from flowkit.workspace.spawn import Spawner

T = TypeVar("T")

STEP_PROCESS = "_FLOWKIT_STEP_PROCESS"
"""The environment variable in which a step's own process has its id."""


class Stream(Protocol):
    """One of a run's streams, as an attempt writes to it."""

    @property
    def is_stale(self) -> bool:
        """Whether readers still have an earlier attempt's items, because this one has written nothing."""

    def write(self, value: object) -> None:
        """Add a copy of a value. It is committed within moments, and no later than the attempt's outcome.

        This returns at once, except that a thread waits while the journal is megabytes behind.
        """

    async def drain(self) -> None:
        """Wait while the journal is megabytes behind. Async code that writes in bulk should call this."""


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
    def replaying(self) -> bool:
        """Whether the code is doing again what it did before its run was parked, moved or retried."""

    @property
    def waited(self) -> bool:
        """In a transactional action, whether an earlier call of this attempt raised `Suspend`."""

    @property
    def woken(self) -> bool:
        """In a transactional action that raised `Suspend`, whether its topic has been woken since."""

    @property
    def tx(self) -> WriteTransaction:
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

    def after_commit(self, function: Callable[[Journal], object]) -> None:
        """In a transactional action, call a function in a thread once what it has appended is durable.

        The run goes on meanwhile. It is called at most once, since a crash may come first, and its error
        is only logged.
        """

    def emit(self, progress: object) -> None:
        """Record progress for those who follow the run. Of reports in quick succession, the last is kept."""

    def stream(self, name: str, type: object = None) -> Stream:
        """Return the run's stream of this name, of which `Handle.stream` reads every item.

        With a `type`, values are checked and stored as results are, and without one as messages are.
        """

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


step_in_progress: ContextVar[Step | None] = ContextVar("flowkit_step", default=None)


def is_step_process() -> bool:
    """Return whether this process is one that a worker has started for actions with `process=True`."""
    return os.environ.get(STEP_PROCESS) == str(os.getpid())


def step() -> Step:
    """Return the attempt that is running. Only an action's implementation may call this."""
    running = step_in_progress.get()
    if running is None:
        raise PlanError(
            "outside_step", "step() works only inside an action that an engine is running", caller_site()
        )
    return running
