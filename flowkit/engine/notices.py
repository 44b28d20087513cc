"""Telling a person at a terminal what the run that they wait for is itself waiting for.

One thread looks at all such runs a few times a second, so a run that ends at once costs next to nothing,
and without a terminal there is no thread.
"""

import os
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from flowkit.engine.embedded import EmbeddedWorker
from flowkit.engine.plans import source_of
from flowkit.errors import Refused
from flowkit.runs import questions
from flowkit.runs.lookup import existing
from flowkit.runs.questions import Question
from flowkit.runs.views import StepView, WayOut, awaited_runs, describe_wait, remedy_for, steps_of
from journal import JournalError, Transaction
from journal.common.cleanup import cleanup_manager
from journal.common.locations import is_url, shown
from journal.common.terminal import counted, one_line
from projections.flows import History, Run, runs

_LOOK_SECONDS = 0.2
_PATIENCE_SECONDS = 2.0
"""For what usually ends by itself, as a wait for a worker or for a slot does."""
_LONG_TIMER_MS = 5000
_MOST_AT_ONCE = 5
_MOST_QUESTIONS = 1000
_LONGEST_TEXT = 500


class _Notice(NamedTuple):
    subject: Hashable
    """What the notice is about. Each subject is printed once."""
    text: str
    commands: Sequence[tuple[str, str, list[str], list[str]]] = ()
    patience: float = 0


@dataclass
class _Awaited:
    callers: int = 0
    told: set[Hashable] = field(default_factory=set)
    seen_since: dict[Hashable, float] = field(default_factory=dict)


class Notices:
    """Writes to standard error, and only while that is a terminal."""

    def __init__(self, worker: EmbeddedWorker, *, is_wanted: bool) -> None:
        self._worker = worker
        self._is_wanted = is_wanted
        location = worker.journal.location
        is_path = location != ":memory:" and not is_url(location)
        self._location = str(Path(location).absolute()) if is_path else location
        self._awaited: dict[str, _Awaited] = {}
        self._is_looking = False
        self._lock = threading.Lock()

    def about(self, id: str) -> AbstractContextManager[None]:
        """Tell of a run's waits during a block."""
        return self._watching(id) if self._is_wanted and _has_terminal() else nullcontext()

    @cleanup_manager
    def _watching(self, id: str) -> Iterator[None]:
        with self._lock:
            awaited = self._awaited.setdefault(id, _Awaited())
            awaited.callers += 1
            if not self._is_looking:
                self._is_looking = True
                threading.Thread(target=self._look, name="flowkit-notices", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                awaited.callers -= 1
                if not awaited.callers:
                    del self._awaited[id]

    def _look(self) -> None:
        pause = _LOOK_SECONDS
        while True:
            time.sleep(pause)
            with self._lock:
                if not (watched := dict(self._awaited)):
                    self._is_looking = False
                    return
            began = time.thread_time()
            for id, awaited in watched.items():
                with suppress(JournalError, Refused, OSError):  # The caller hears of what matters.
                    self._tell(id, awaited)
            # Looking at a large run is slow, and may take only a twentieth of the time.
            pause = max(_LOOK_SECONDS, 20 * (time.thread_time() - began))

    def _tell(self, id: str, awaited: _Awaited) -> None:
        with self._worker.journal.read() as tx:
            untold = {
                each.subject: each for each in self._notices(tx, id) if each.subject not in awaited.told
            }
        now = time.monotonic()
        awaited.seen_since = {subject: awaited.seen_since.get(subject, now) for subject in untold}
        due = [each for each in untold.values() if now - awaited.seen_since[each.subject] >= each.patience]
        awaited.told.update(each.subject for each in due)
        if more := due[_MOST_AT_ONCE:]:
            asks = any(command[1] == "answer" for each in more for command in each.commands)
            listing = ("to see them", "questions" if asks else "show", [id], list[str]())
            due[_MOST_AT_ONCE:] = [
                _Notice(None, f"run {id!r} has {counted(len(more), 'more wait')}", [listing])
            ]
        lines = [line for notice in due for line in self._lines(notice)]
        if lines and awaited.callers and _has_terminal():
            print("".join(f"{one_line(line)}\n" for line in lines), end="", file=sys.stderr, flush=True)

    def _notices(self, tx: Transaction, id: str) -> Iterator[_Notice]:
        members = {run.id: run for run in awaited_runs(tx, existing(tx, id)) if not run.status.ended}
        for question in questions.listed(tx, run=id, limit=_MOST_QUESTIONS):
            if question.run in members:
                yield _about_question(question)
        settings = self._worker.settings
        for run in members.values():
            if runs.is_due(run.due_at, tx) and not (settings.is_worker and run.pool in settings.pools):
                yield self._about_worker(run)
            else:
                steps = steps_of(History.read(tx, run))
                yield from filter(None, (_about_step(run, step, tx.now) for step in steps))

    def _about_worker(self, run: Run) -> _Notice:
        pool = f" of the pool {run.pool!r}" if run.pool else ""
        target = source_of(self._worker.registry, run.round_flow) or "TARGET"
        command = ("if none is running", "worker", [target], ["--pool", run.pool] if run.pool else [])
        text = f"run {run.id!r} waits for a worker{pool} that knows {run.round_flow}"
        return _Notice(("worker", run.pool, run.round_flow), text, [command], _PATIENCE_SECONDS)

    def _lines(self, notice: _Notice) -> Iterator[str]:
        yield f"flowkit: {notice.text}"
        if notice.commands and self._location == ":memory:":
            yield "  no command can reach a journal in memory: use another thread, or give the engine a file"
            return
        # A password cannot be printed, so a variable that holds one serves better than an option.
        named = os.environ.get("FLOWKIT_JOURNAL", "")
        journal = "" if is_url(named) and shown(named) == self._location else self._location
        for command in notice.commands:
            way = WayOut.of(*command, journal)
            yield f"  {way.purpose}:"
            yield f"    {shlex.join([_program(), *way.argv[1:]])}"


def _about_question(question: Question) -> _Notice:
    text = f"run {question.run!r} waits for an answer to: {one_line(question.prompt, _LONGEST_TEXT)}"
    options = ("yes", "no") if question.kind == "confirm" else question.options or ()
    if options and len(options) <= _MOST_AT_ONCE and all(map(str.isprintable, options)):
        answers = [(f"to answer {one_line(option, 60)}", option) for option in options]
    else:
        expected = "JSON" if question.kind == "json" else "text"
        if options:
            expected = f"one of {one_line(', '.join(options), _LONGEST_TEXT)}"
        answers = [(f"to answer, with {expected} in place of ANSWER", "ANSWER")]
    return _Notice(
        question.token, text, [(why, "answer", [question.token, word], []) for why, word in answers]
    )


def _about_step(run: Run, step: StepView, now: int) -> _Notice | None:
    if (wait := step.wait) is None or wait.reason in ("question", "child"):
        return None
    text = f"run {run.id!r}: {step.name} {one_line(describe_wait(wait), _LONGEST_TEXT)}"
    if remedy := remedy_for(run.id, wait):
        purpose, name, arguments, options = remedy
        purpose += ", with its value in place of JSON" if name != "resume" else ""
        return _Notice((wait.topic, wait.detail), text, [(purpose, name, arguments, options)])
    if wait.until is None or wait.topic is not None:
        return _Notice((step.action, wait.reason), text, patience=_PATIENCE_SECONDS)
    if wait.until - now < _LONG_TIMER_MS:
        return None
    # A loop is told of once, and again only if it comes to wait ten times as long.
    return _Notice((step.action, wait.reason, len(str(wait.until - step.record.started_at))), text)


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is missing, closed, or no real file.
        return False


def _program() -> str:
    """Return a word that starts the command, even if this program's environment was never activated."""
    beside = Path(sys.executable).with_name("flowkit")
    return str(beside) if beside.is_file() and shutil.which("flowkit") != str(beside) else "flowkit"
