"""What `step()` returns."""

import threading
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from flowkit.definition.growing import GrowingLists
from flowkit.definition.runtime import step_in_progress
from flowkit.engine.logs import log, step_logger
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.outside import OutsideCommit
from flowkit.engine.steps.replay import ReplayGate
from flowkit.engine.steps.streams import StepStreams, StreamWriter
from flowkit.errors import DeclarationError, Defect
from flowkit.values.codec import store_undeclared
from flowkit.values.masking import masked_json
from journal import Journal, WriteTransaction
from journal.core.sizes import SizeLimit
from projections.flows.events import StepProgressed

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from flowkit.engine.steps.workspace import WorkspaceScope
    from flowkit.workspace.fs import FileSystem
    from flowkit.workspace.http import Http
    from flowkit.workspace.jj import Jj
    from flowkit.workspace.services import Services
    from flowkit.workspace.spawn import Spawner

T = TypeVar("T")

MAX_PROGRESS_BYTES = 1 << 16
PROGRESS_LIMIT = SizeLimit(MAX_PROGRESS_BYTES, "report a summary, and return the rest as the result")
_PROGRESS_SECONDS = 0.05


class StepContext:
    """One attempt, for its implementation, in whichever thread that runs. See `Step` for the meanings."""

    streams: StepStreams | None = None
    hangs = False
    """Whether a test has said that the code will never return."""
    outside: OutsideCommit | None = None
    is_discarded = False
    """Whether the code was interrupted at an `await`, so that it will be replayed or is not wanted."""

    def __init__(
        self,
        call: StepCall,
        attempt: int,
        started_at: int,
        *,
        tx: WriteTransaction | None = None,
        scope: "WorkspaceScope | None" = None,
    ) -> None:
        self.run_id = call.run.id
        self.round = call.run.history.round
        self.address = call.address
        self.ceiling = call.ceiling
        self.registry = call.run.services.registry
        self.attempt = attempt
        self.started_at = started_at
        self.interrupted = False
        self.waited = False
        self.woken = False
        self.is_over = False
        self.gate: ReplayGate | None = None
        self.after_commits: tuple[Callable[[Journal], object], ...] = ()
        self._call = call
        self._settings = call.run.services.settings
        self._tx = tx
        self._scope = scope
        self._progress: msgspec.Raw | None = None
        self._lock = threading.Lock()

    @property
    def idempotency_key(self) -> str:
        return self._call.declared_key or self._call.invocation_key

    @property
    def replaying(self) -> bool:
        return self.gate is not None and self.gate.is_replaying

    @property
    def priority(self) -> int:
        return self._call.priority

    @property
    def tx(self) -> WriteTransaction:
        if self._tx is None:
            raise DeclarationError(
                f"{self._call.name} has no transaction: declare it with transactional=True"
            )
        return self._tx

    @cached_property
    def growing_lists(self) -> GrowingLists:
        return GrowingLists()

    @cached_property
    def log(self) -> "FilteringBoundLogger":
        def send(level: str, event: object, fields: dict[str, Any]) -> None:
            if not self.replaying:
                log(level, event, **fields)

        return step_logger(send).bind(run=self.run_id, step=self._call.name, attempt=self.attempt)

    @property
    def fs(self) -> "FileSystem":
        return self._services().fs

    @property
    def spawn(self) -> "Spawner":
        return self._services().spawn

    @property
    def http(self) -> "Http":
        return self._services().http

    @property
    def jj(self) -> "Jj":
        return self._services().jj

    def require(self, operation: str, resource: str) -> None:
        self._services().require(operation, resource)

    def resource(self, kind: Any) -> Any:
        for resource in self._settings.resources:
            if isinstance(resource, kind):
                return resource
        raise DeclarationError(
            f"this engine has no {kind.__name__}: give it one in `Engine(resources=[...])`"
        )

    def after_commit(self, function: Callable[[Journal], object]) -> None:
        _ = self.tx
        self.after_commits += (function,)

    def emit(self, progress: object) -> None:
        stored = store_undeclared(progress, "progress", PROGRESS_LIMIT, for_display=True)
        data = masked_json(bytes(stored.data), url_passwords=False)
        with self._lock:
            is_first, self._progress = self._progress is None, msgspec.Raw(data)
        if is_first and not self.is_over:
            loop = self._call.run.services.loop
            loop.call_soon_threadsafe(loop.call_later, _PROGRESS_SECONDS, self._record_progress)

    def stream(self, name: str, type: object = None) -> StreamWriter:
        with self._lock:
            if self.streams is None:
                self.streams = StepStreams(self._call, self.attempt, self.gate, self._tx)
                if self.is_discarded:
                    self.streams.mute()
                if self.is_over:
                    self.streams.close(was_interrupted=self.interrupted)
        return self.streams.open(name, type)

    def outside_commit(self) -> OutsideCommit:
        self.outside = self.outside or OutsideCommit(self._call)
        return self.outside

    def discard_output(self) -> None:
        """Drop what the code writes to streams as it unwinds, since a replay would not repeat that."""
        self.is_discarded = True
        if self.streams is not None:
            self.streams.mute()

    def while_waiting(self, wait: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Wait for other steps, and let them have the workspace meanwhile."""
        lock = self._scope.lock if self._scope and not self.interrupted else None
        return wait() if lock is None else lock.lend_while(wait, lambda: self.interrupted)

    def flush(self) -> None:
        """Record the progress and the items that are waiting for their timers."""
        self._record_progress()
        if self.streams is not None:
            self.streams.release_held()
            self.streams.flush()

    def close(self) -> None:
        """Record the last progress and items. Nothing that a runaway thread writes later is kept."""
        if self._progress is not None:
            self._record_progress()
        with self._lock:
            self.is_over = True
        if self.streams is not None:
            self.streams.close(was_interrupted=self.interrupted)

    def _record_progress(self) -> None:
        with self._lock:
            latest, self._progress = self._progress, None
        if latest is not None and not self.is_over:
            self._call.run.writer.record(StepProgressed(self.address, latest))

    def _services(self) -> "Services":
        from flowkit.workspace.services import Services  # Most programs never pay for the workspace.

        if self.is_over:  # A thread that outlived its timeout would write over the next attempt's work.
            raise Defect(f"attempt {self.attempt} of {self._call.name} is over, and has no services")
        root = self._settings.workspace.root if self._settings.workspace else self._first_folder
        return Services(
            root, self.ceiling, self._call.cell.vertex.effects, self._scope.files if self._scope else None
        )

    @cached_property
    def _first_folder(self) -> Path:
        return Path.cwd()


def outside_commit() -> OutsideCommit | None:
    """Return what the running step needs to commit elsewhere, or nothing where no engine runs the code."""
    running = step_in_progress.get()
    return running.outside_commit() if isinstance(running, StepContext) else None
