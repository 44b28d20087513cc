"""What `step()` returns."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from flowkit.errors import DeclarationError, Defect
from flowkit.values.codec import store_undeclared
from flowkit.values.masking import masked_entry, masked_json
from journal import Journal, WriteTransaction
from journal.core.sizes import SizeLimit
from projections.flows.events import StepProgressed

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger

    from flowkit.engine.step import StepRun
    from flowkit.engine.workspace_turn import WorkspaceTurn
    from flowkit.workspace import Files
    from flowkit.workspace.fs import FileSystem
    from flowkit.workspace.http import Http
    from flowkit.workspace.jj import Jj
    from flowkit.workspace.services import Services
    from flowkit.workspace.spawn import Spawner

MAX_PROGRESS_BYTES = 1 << 16
_PROGRESS_LIMIT = SizeLimit(MAX_PROGRESS_BYTES, "report a summary, and return the rest as the result")
_PROGRESS_SECONDS = 0.05


class StepContext:
    """One attempt, for its implementation, in whichever thread that runs. See `Step` for the meanings."""

    def __init__(
        self, step: "StepRun", attempt: int, started_at: int, tx: WriteTransaction | None = None
    ) -> None:
        self.run_id = step.drive.id
        self.round = step.drive.history.round
        self.address = step.address
        self.catalog = step.drive.worker.catalog
        self.ceiling = step.ceiling
        self.attempt = attempt
        self.started_at = started_at
        self.interrupted = False
        self.waited = False
        self.woken = False
        self.files: Files | None = None
        self.turn: WorkspaceTurn | None = None
        self.afterwards: tuple[Callable[[Journal], object], ...] = ()
        self._step = step
        self._tx = tx
        self._progress: msgspec.Raw | None = None
        self._over = False

    @property
    def idempotency_key(self) -> str:
        return self._step.declared_key or self._step.invocation_key

    @property
    def tx(self) -> WriteTransaction:
        if self._tx is None:
            raise DeclarationError(
                f"{self._step.name} has no transaction: declare it with transactional=True"
            )
        return self._tx

    @cached_property
    def log(self) -> "FilteringBoundLogger":
        import structlog

        def without_secrets(
            logger: object, method: str, entry: "EventDict"
        ) -> tuple[tuple[()], dict[str, Any]]:
            return (), masked_entry(dict(entry))

        logger: FilteringBoundLogger = structlog.wrap_logger(
            structlog.get_logger(),
            [structlog.processors.format_exc_info, without_secrets],  # A traceback may hold a secret too.
            structlog.make_filtering_bound_logger(0),
        )
        return logger.bind(execution=self.run_id, step=self._step.name, attempt=self.attempt)

    @property
    def fs(self) -> "FileSystem":
        return self._services.fs

    @property
    def spawn(self) -> "Spawner":
        return self._services.spawn

    @property
    def http(self) -> "Http":
        return self._services.http

    @property
    def jj(self) -> "Jj":
        return self._services.jj

    def require(self, operation: str, resource: str) -> None:
        self._services.require(operation, resource)

    def resource(self, kind: Any) -> Any:
        for resource in self._step.drive.worker.settings.resources:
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
        with self._step.drive.worker.progress_lock:
            first, self._progress = self._progress is None, msgspec.Raw(data)
        if first and not self._over:
            loop = self._step.drive.worker.loop
            loop.call_soon_threadsafe(loop.call_later, _PROGRESS_SECONDS, self._record_progress)

    def close(self) -> None:
        """Record the last progress. Nothing that a runaway thread emits later is kept."""
        if self._progress is not None:
            self._record_progress()
        self._over = True

    def _record_progress(self) -> None:
        with self._step.drive.worker.progress_lock:
            latest, self._progress = self._progress, None
        if latest is not None and not self._over:
            self._step.drive.ledger.record(StepProgressed(self.address, latest))

    @property
    def _services(self) -> "Services":
        if self._over:  # A thread that outlived its timeout would write over the next attempt's work.
            raise Defect(f"attempt {self.attempt} of {self._step.name} is over, and has no services")
        return self._guarded

    @cached_property
    def _guarded(self) -> "Services":
        from flowkit.workspace.services import Services

        workspace = self._step.drive.worker.settings.workspace
        root = workspace.root if workspace else Path.cwd()
        return Services(root, self._step.ceiling, self._step.cell.vertex.effects, self.files)
