"""The thread in which one observer hears its reports."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

from flowkit.engine.logs import log
from flowkit.engine.observing.observer import Instrumentation, Observer
from flowkit.values.failures import record_error

MAX_BACKLOG = 100_000


def log_failure(observer: Observer, method: str, error: BaseException) -> None:
    recorded = record_error(error)
    name = f"{type(observer).__name__}.{method}"
    log("error", "an observer failed", observer=name, error=str(recorded), exception=recorded.traceback)


class ObserverThread:
    """Starts with the first report. Any thread may call its methods, and only `wait` blocks."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self._backlog: deque[tuple[str, object, Callable[[], Context]]] = deque()
        """Each report stays here until it has been heard."""
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_dropping = False
        self._is_closed = False

    def hears(self, method: str) -> bool:
        """Return whether the observer has code of its own for a method."""
        own = getattr(self.observer, method, None)
        return own is not None and getattr(own, "__func__", own) is not getattr(Instrumentation, method)

    def tell(self, method: str, report: object, new_context: Callable[[], Context]) -> None:
        with self._changed:
            if len(self._backlog) >= MAX_BACKLOG:
                if not self._is_dropping:
                    self._log("an observer is too far behind, and misses reports")
                self._is_dropping = True
            elif not self._is_closed:
                self._backlog.append((method, report, new_context))
                self._changed.notify_all()
                if self._thread is None:
                    # A daemon, so that an observer that hangs cannot keep the process alive.
                    thread = threading.Thread(target=self._work, name="flowkit-observer", daemon=True)
                    thread.start()
                    self._thread = thread

    def wait(self, seconds: float | None) -> None:
        """Wait until every report has been heard, unless it is the observer itself that asks."""
        if threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.wait_for(lambda: not self._backlog or self._is_closed, seconds)

    def close(self) -> None:
        with self._changed:
            if self._backlog and not self._is_closed:
                self._log("the engine has closed before an observer had heard every report")
            self._is_closed = True
            self._changed.notify_all()

    def _log(self, event: str) -> None:
        log("error", event, observer=type(self.observer).__name__, reports=len(self._backlog))

    def _work(self) -> None:
        runner = asyncio.Runner()  # It makes no loop until there is a coroutine.
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._is_closed)
                if self._is_closed:
                    break
                method, report, new_context = self._backlog[0]
            try:
                context = new_context()
                outcome: Any = context.run(getattr(self.observer, method), report)
                if inspect.iscoroutine(outcome):
                    runner.run(outcome, context=context)
            except BaseException as error:
                log_failure(self.observer, method, error)
            with self._changed:
                self._backlog.popleft()
                if not self._backlog:
                    self._is_dropping = False
                    self._changed.notify_all()
        runner.close()
