"""All of one engine's observers, as the engine sees them.

An engine tells its observers only of what it has committed itself. So no fact is told twice, however many
workers there are and however often they replay, and one is lost if the process dies just after its commit.
"""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

import msgspec

from flowkit.definition.variables import Propagation
from flowkit.engine.logs import log
from flowkit.engine.observing.observer import Instrumentation, Observer
from flowkit.engine.observing.reports import (
    REPORTED,
    AttemptReport,
    RunNews,
    news_of,
    report_of_claim,
)
from flowkit.engine.observing.thread import ObserverThread, log_failure
from flowkit.errors import DeclarationError, Refused
from flowkit.values.masking import refuse_secret
from journal import Journal, JournalError, WriteTransaction
from journal.core.codec import check_text
from journal.errors import StorageFailed

T = TypeVar("T")

MAX_HEADER_BYTES = 8192

_HEARD = ("run_started", "run_parked", "run_stuck", "run_ended", "attempt_ended", "attempt_interrupted")
_INLINE = ("save_context", "restore_context", "enter_attempt")


class Observers:
    """Passes reports to an engine's observers.

    It is false if there are none, so callers can skip the work.
    """

    def __init__(self, observers: Iterable[Observer], variables: Propagation) -> None:
        self._threads = [_checked(ObserverThread(each)) for each in observers]
        self._hearing = {method: [each for each in self._threads if each.hears(method)] for method in _HEARD}
        self._instruments = [
            each.observer for each in self._threads if isinstance(each.observer, Instrumentation)
        ]
        self._variables = variables
        self.follow_attempts = bool(self._instruments or self._hearing["attempt_ended"])

    def __bool__(self) -> bool:
        return bool(self._threads)

    # Reports

    def with_news(
        self, work: Callable[[WriteTransaction], T], tx: WriteTransaction
    ) -> tuple[T, list[RunNews]]:
        """Do some work, and return its result with what to `tell` once it has been committed."""
        before = tx.position
        result = work(tx)
        return result, self.news_after(tx, before)

    def news_after(self, tx: WriteTransaction, position: int) -> list[RunNews]:
        """Return what to `tell` of the events that a transaction has appended after a position."""
        return list(_news_after(tx, position)) if self and tx.position > position else []

    def tell(self, news: list[RunNews]) -> None:
        for method, report, variables in news:
            self._tell(method, report, partial(self._variables.restore_known, variables))

    def tell_of_attempt(self, attempt: AttemptReport, context: Context) -> None:
        method = "attempt_interrupted" if attempt.status == "interrupted" else "attempt_ended"
        self._tell(method, attempt, context.copy)

    def wait(self) -> None:
        """Wait until every report has been heard."""
        for thread in self._threads:
            thread.wait(None)

    def close(self, seconds: float) -> None:
        """Give the observers so long to hear what is left."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.wait(max(0, deadline - time.monotonic()))
            thread.close()

    # Context

    def header_maker(self, context: Context) -> Callable[[str, str], dict[str, str]] | None:
        """Return what gives a run that is started in this context its headers, if anything does."""
        return partial(self._headers, context) if self._instruments else None

    def restored(self, journal: Journal, id: str, lent: Context | None) -> Context | None:
        """Return a claimed run's context, with what the instrumentation sets for it."""
        if not self._instruments:
            return lent
        context = Context() if lent is None else lent.copy()
        try:
            with journal.read() as tx:
                run = report_of_claim(tx, id)
        except (JournalError, Refused) as error:
            log("error", "a run's headers could not be read", run=id, error=repr(error))
            return lent
        context.run(self._call_each, "restore_context", run)
        return context

    def enter_attempt(self, attempt: AttemptReport) -> None:
        self._call_each("enter_attempt", attempt)

    def _tell(self, method: str, report: object, new_context: Callable[[], Context]) -> None:
        for thread in self._hearing[method]:
            try:
                thread.tell(method, report, new_context)
            except RuntimeError as error:  # The process may have no more threads.
                log_failure(thread.observer, method, error)

    def _call_each(self, method: str, report: object) -> None:
        for instrument in self._instruments:
            try:
                getattr(instrument, method)(report)
            except (Exception, SystemExit) as error:
                log_failure(instrument, method, error)

    def _headers(self, context: Context, run: str, flow: str) -> dict[str, str]:
        headers: dict[str, str] = {}
        for instrument in self._instruments:
            try:
                headers |= _checked_headers(context.copy().run(instrument.save_context, run, flow))
            except (Exception, SystemExit) as error:
                log_failure(instrument, "save_context", error)
        return headers


def _news_after(tx: WriteTransaction, position: int) -> Iterator[RunNews]:
    for record in tx.appended(position, REPORTED):
        try:
            if news := news_of(tx, record):
                yield news
        except StorageFailed:
            raise
        except Exception as error:  # A run whose past cannot be read must still be parked.
            log("error", "a run could not be reported", stream=record.stream, error=repr(error))


def _checked(thread: ObserverThread) -> ObserverThread:
    name = type(thread.observer).__name__
    if not any(map(thread.hears, (*_HEARD, *_INLINE))):
        raise DeclarationError(f"{name} would hear nothing: give it one of {', '.join(_HEARD[:-1])}")
    for method in _INLINE:
        if inspect.iscoroutinefunction(getattr(thread.observer, method, None)):
            raise DeclarationError(f"{name}.{method} is called in the engine's own code: drop its `async`")
    return thread


def _checked_headers(given: Any) -> dict[str, str]:
    headers = msgspec.convert(dict(given), dict[str, str])
    for text in (*headers, *headers.values()):
        check_text(text, "a header")
    if len(data := msgspec.json.encode(headers)) > MAX_HEADER_BYTES:
        raise ValueError(f"the headers take {len(data):,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    refuse_secret(data, "a header")
    return headers
