"""What `step()` returns."""

import threading
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import msgspec

from flowkit.engine.logs import log
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.replay import ReplayGate
from flowkit.errors import DeclarationError, Defect
from flowkit.values.codec import store_undeclared
from flowkit.values.masking import masked_json
from journal import Journal, WriteTransaction
from journal.core.sizes import SizeLimit
from projections.flows.events import StepProgressed

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger

    from flowkit.engine.steps.workspace import WorkspaceScope
    from flowkit.workspace.fs import FileSystem
    from flowkit.workspace.http import Http
    from flowkit.workspace.jj import Jj
    from flowkit.workspace.services import Services
    from flowkit.workspace.spawn import Spawner

T = TypeVar("T")

MAX_PROGRESS_BYTES = 1 << 16
_PROGRESS_LIMIT = SizeLimit(MAX_PROGRESS_BYTES, "report a summary, and return the rest as the result")
_PROGRESS_SECONDS = 0.05


class StepContext:
    """One attempt, for its implementation, in whichever thread that runs. See `Step` for the meanings."""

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
        self.afterwards: tuple[Callable[[Journal], object], ...] = ()
        self._call = call
        self._settings = call.run.services.settings
        self._tx = tx
        self._scope = scope
        self._progress: msgspec.Raw | None = None
        self._progress_lock = threading.Lock()

    @property
    def idempotency_key(self) -> str:
        return self._call.declared_key or self._call.invocation_key

    @property
    def tx(self) -> WriteTransaction:
        if self._tx is None:
            raise DeclarationError(
                f"{self._call.name} has no transaction: declare it with transactional=True"
            )
        return self._tx

    @cached_property
    def log(self) -> "FilteringBoundLogger":
        import structlog  # It takes longer to import than a short run.

        def send(_: object, level: str, entry: "EventDict") -> NoReturn:
            if not (self.gate and self.gate.is_replaying):
                log(level, entry.pop("event", ""), **entry)
            raise structlog.DropEvent

        # As text, a traceback can be masked.
        processors: list[Any] = [structlog.processors.format_exc_info, send]
        logger: FilteringBoundLogger = structlog.wrap_logger(
            structlog.ReturnLogger(), processors, structlog.make_filtering_bound_logger(0)
        )
        return logger.bind(execution=self.run_id, step=self._call.name, attempt=self.attempt)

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
        self.afterwards += (function,)

    def emit(self, progress: object) -> None:
        stored = store_undeclared(progress, "progress", _PROGRESS_LIMIT)
        data = masked_json(bytes(stored.data), url_passwords=False)
        with self._progress_lock:
            is_first, self._progress = self._progress is None, msgspec.Raw(data)
        if is_first and not self.is_over:
            loop = self._call.run.services.loop
            loop.call_soon_threadsafe(loop.call_later, _PROGRESS_SECONDS, self._record_progress)

    def while_waiting(self, wait: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Wait for other steps, and let them have the workspace meanwhile."""
        turn = self._scope.turn if self._scope and not self.interrupted else None
        return wait() if turn is None else turn.lend_while(wait, lambda: self.interrupted)

    def close(self) -> None:
        """Record the last progress. Nothing that a runaway thread emits later is kept."""
        if self._progress is not None:
            self._record_progress()
        self.is_over = True

    def _record_progress(self) -> None:
        with self._progress_lock:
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
