"""The callers of `engine.run` who are waiting, and who lend their context variables to their runs."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from contextvars import Context

from msgspec.structs import replace

from flowkit.errors import IdentityConflict
from flowkit.runs.admission import Request, joined
from journal import Transaction
from journal.common.cleanup import cleanup_manager


class WaitingCallers:
    """Keeps each caller's context variables, for its run to get back after a park. Any thread may use it."""

    def __init__(self) -> None:
        self._waiting: dict[str, dict[int, Request]] = {}
        self._lock = threading.Lock()

    @cleanup_manager
    def waiting_for(self, request: Request) -> Iterator[None]:
        """Lend a request's context to its run until the block ends."""
        runs = {request.id, request.earlier_id or request.id}
        with self._lock:
            for run in runs:
                self._waiting.setdefault(run, {})[id(request)] = request
        try:
            yield
        finally:
            with self._lock:
                for run in runs:
                    del self._waiting[run][id(request)]
                    if not self._waiting[run]:
                        del self._waiting[run]

    def context_for(self, tx: Transaction, run: str) -> Context | None:
        """Return the context of the first caller who waits for this very run, and not just for its id."""
        with self._lock:
            requests = list(self._waiting.get(run, {}).values())
        for request in requests:
            with suppress(IdentityConflict):
                joined(tx, replace(request, id=run))
                return request.lent
        return None
