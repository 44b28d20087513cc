"""A stand-in for `step()`, for a test that calls an action's bare function."""

import os
from collections.abc import Callable, Sequence
from contextvars import Token
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.declaration import checked_capabilities
from flowkit.definition.runtime import Step, Stream, step_in_progress
from flowkit.engine.steps.context import PROGRESS_LIMIT
from flowkit.engine.steps.streams import stored_item
from flowkit.errors import DeclarationError
from flowkit.runs.streams import checked_name, codec_of
from flowkit.values.codec import ValueCodec, store_undeclared
from flowkit.values.masking import refuse_secret
from journal import Journal, WriteTransaction

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger

    from flowkit.workspace.fs import FileSystem
    from flowkit.workspace.http import Http
    from flowkit.workspace.jj import Jj
    from flowkit.workspace.services import Services
    from flowkit.workspace.spawn import Spawner


@dataclass(kw_only=True, eq=False)
class FakeStep:
    """What `step()` gives within `with FakeStep(...)`. See `Step` for the meanings.

    It keeps what the code reports, and refuses what an engine could not store. Its services are real.
    """

    run_id: str = "test"
    round: int = 0
    address: str = "step"
    attempt: int = 1
    idempotency_key: str = "key"
    started_at: int = 0
    interrupted: bool = False
    replaying: bool = False
    waited: bool = False
    woken: bool = False
    resources: Sequence[object] = ()
    capabilities: Sequence[str] | None = None
    workspace: str | os.PathLike[str] = field(default_factory=Path.cwd)
    transaction: WriteTransaction | None = None
    """What `step().tx` gives."""

    progress: list[object] = field(default_factory=list, init=False)
    """All that was given to `emit`."""
    streams: dict[str, list[object]] = field(default_factory=dict, init=False)
    """The items of each stream."""
    logs: list[dict[str, Any]] = field(default_factory=list, init=False)
    """The fields of each line, with its `event` and its `level`."""
    after_commits: list[Callable[[Journal], object]] = field(default_factory=list, init=False)
    """What was given to `after_commit`, which only the test calls."""

    def __post_init__(self) -> None:
        self._tokens: list[Token[Step | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(step_in_progress.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        step_in_progress.reset(self._tokens.pop())

    @property
    def tx(self) -> WriteTransaction:
        """The `transaction` that it was given."""
        if self.transaction is None:
            raise DeclarationError("this step has no transaction: give it one in `FakeStep(transaction=...)`")
        return self.transaction

    @cached_property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger that writes to `logs`."""
        import structlog  # It is slow to import.

        def keep(_: object, level: str, entry: "EventDict") -> str:
            self.logs.append({**entry, "level": level})
            raise structlog.DropEvent

        logger: FilteringBoundLogger = structlog.wrap_logger(
            structlog.ReturnLogger(), [keep], structlog.make_filtering_bound_logger(0)
        )
        return logger

    @property
    def fs(self) -> "FileSystem":
        """Real files, in the `workspace`."""
        return self._services.fs

    @property
    def spawn(self) -> "Spawner":
        """Real programs."""
        return self._services.spawn

    @property
    def http(self) -> "Http":
        """Real HTTP requests."""
        return self._services.http

    @property
    def jj(self) -> "Jj":
        """The Jujutsu repository of the `workspace`."""
        return self._services.jj

    def require(self, operation: str, resource: str) -> None:
        """Raise `CapabilityDenied` unless the `capabilities` allow this."""
        self._services.require(operation, resource)

    def resource(self, kind: Any) -> Any:
        """Return the first of the `resources` that is of this class."""
        for resource in self.resources:
            if isinstance(resource, kind):
                return resource
        raise DeclarationError(
            f"this step has no {kind.__name__}: give it one in `FakeStep(resources=[...])`"
        )

    def after_commit(self, function: Callable[[Journal], object]) -> None:
        """Add a function to `after_commits`."""
        _ = self.tx
        self.after_commits.append(function)

    def emit(self, progress: object) -> None:
        """Add a copy of a report to `progress`."""
        store_undeclared(progress, "progress", PROGRESS_LIMIT, for_display=True)
        self.progress.append(deepcopy(progress))

    def stream(self, name: str, type: object = None) -> Stream:
        """Return a stream that adds to `streams`."""
        items = self.streams.setdefault(checked_name(name), [])
        return _FakeStream(name, None if type is None else codec_of(type), items)

    @cached_property
    def _services(self) -> "Services":
        from flowkit.workspace.services import Services  # Most tests never pay for the workspace.

        return Services(self.workspace, Ceiling().narrow(checked_capabilities(self.capabilities, "the step")))


@dataclass
class _FakeStream:
    name: str
    codec: ValueCodec[Any] | None
    items: list[object]
    is_stale: bool = False

    def write(self, value: object) -> None:
        refuse_secret(
            stored_item(value, self.name, self.codec).data,
            f"an item of the stream {self.name!r}",
            short=False,
        )
        self.items.append(deepcopy(value))

    async def drain(self) -> None:
        pass
