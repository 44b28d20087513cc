"""The worker's side of an attempt that runs in a process of its own. `process_server` is the other side.

A thread sends the code and the arguments, and does whatever the code asks of `step()` until it has ended.
The code is loaded before the start is recorded, so imports neither use up a timeout nor put a step in doubt.
"""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from flowkit.definition.portable import Packer, Propagated, unpack, unpack_error
from flowkit.engine.logs import log
from flowkit.engine.runtime.processes import StepProcess
from flowkit.engine.steps import process_server
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.code import CodeRun
from flowkit.engine.steps.context import StepContext
from flowkit.engine.steps.process_server import WorkerEnvironment, outcome_of
from flowkit.errors import InDoubt, ProcessCrashed
from flowkit.values.masking import remember_secret

MAX_LOAD_SECONDS = 300


class ProcessAttempt:
    """One attempt's use of a process. Call `load`, perhaps `run`, and in any case `leave`."""

    def __init__(self, call: StepCall) -> None:
        self.was_cut_off = False
        """Whether the process ended while the code was running."""
        self._call = call
        self._pool = call.run.services.processes
        self._process: StepProcess | None = None
        self._setup_error: BaseException | None = None
        self._is_killed = False

    async def load(self, code: Callable[..., Any]) -> None:
        """Get a process ready to run the code. If that fails, `run` raises the error."""
        self._process = self._pool.take_idle()
        loading = self._pool.threads.start(partial(self._load, code))
        try:
            await asyncio.wait([loading], timeout=MAX_LOAD_SECONDS)
        finally:
            if is_late := not loading.done():
                self.kill()
                await asyncio.wait([loading])
        self._setup_error = loading.result()[1]
        if is_late:
            message = f"the process of {self._call.name} was still importing after {MAX_LOAD_SECONDS} s"
            self._setup_error = ProcessCrashed(f"{message}: do such work inside the action", -signal.SIGKILL)

    def code_run(self, *arguments: Any) -> CodeRun:
        """Make what runs the attempt, from the arguments of a `CodeRun`."""
        return _ProcessRun(self, *arguments)

    def run(self, context: StepContext) -> object:
        """Block until the code has ended, and return or raise as it did."""
        if self._setup_error is not None:
            raise self._setup_error
        self.was_cut_off = True
        outcome = self._exchange(("run",), context)
        self.was_cut_off = False
        return _value_of(outcome)

    def kill(self) -> None:
        self._is_killed = True
        if (process := self._process) is not None:
            process.kill()

    def leave(self) -> None:
        if self.was_cut_off:  # If it is still running, its thread cleans up.
            self.kill()
        elif self._process is not None:
            self._process.is_usable &= self._setup_error is None  # A failed import leaves modules half made.
            self._pool.give_back(self._process)

    def _load(self, code: Callable[..., Any]) -> None:
        call, packer = self._call, Packer(self._pool.variable_homes)
        variables = Propagated(call.run.services.registry.variables.current())
        job = packer.pack((call.invoke(partial(partial, code)), variables), f"{call.name} or its input")
        request = ("load", call.name, WorkerEnvironment.capture(packer.modules), job)
        specs = {name: module.__spec__ for name, module in packer.modules.items()}
        if (idle := self._process) is not None:
            # A module that has been reloaded, as in a notebook, has a new spec.
            if all(idle.specs.setdefault(name, spec) is spec for name, spec in specs.items()):
                with suppress(ProcessCrashed):  # It died while it was idle.
                    _value_of(self._exchange(request))
                    return
            else:
                self._process = None
                idle.end()
        self._process = StepProcess(process_server.__name__)
        self._process.specs |= specs
        if self._is_killed:
            self._process.kill()
        _value_of(self._exchange(request))

    def _exchange(self, request: tuple[Any, ...], context: StepContext | None = None) -> tuple[str, bytes]:
        """Send a request, answer those that it leads to, and return its outcome."""
        process = self._process
        assert process is not None
        try:
            process.channel.send(request)
            while True:
                kind, data, secrets = process.channel.recv()
                for value, name in secrets.items():
                    remember_secret(name, value)
                if kind != "asks":
                    return kind, data
                process.channel.send(outcome_of(partial(_answer, context, data), "the answer of `step()`"))
        except (EOFError, OSError):
            self._process = None
        code = process.end()
        raise ProcessCrashed(f"the process of {self._call.name} {_how_it_ended(code)}", code)


class _ProcessRun(CodeRun):
    """To the rest of the engine it is synchronous code, but one whose thread can be made to end."""

    def __init__(self, attempt: ProcessAttempt, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.attempt = attempt

    def interrupt(self) -> None:
        super().interrupt()
        self.attempt.kill()

    def _time_out(self) -> None:
        self._timed_out_at, self.timed_since = self._call.run.services.clock.now(), None
        self.interrupt()

    async def _run_in_thread(self, code: Callable[..., Any], slot: object) -> object:
        self.thread = self._call.run.services.processes.threads.start(
            partial(self.attempt.run, self._context)
        )
        value, error = await self.thread
        if self.attempt.was_cut_off and self._tier == "irreversible":
            why = "it ran past its timeout" if self._timed_out_at is not None else "it was stopped"
            raise InDoubt(f"{why}, and was killed" if self._context.interrupted else str(error)) from error
        if error is not None:
            raise error
        return value


def _value_of(outcome: tuple[str, bytes]) -> Any:
    kind, data = outcome
    if kind == "raised":
        raise unpack_error(data)
    return unpack(data)


def _answer(context: StepContext | None, question: bytes) -> object:
    assert context is not None
    match unpack(question):
        case "get", name:
            return getattr(context, name)
        case "call", name, arguments:
            getattr(context, name)(*arguments)
        case "stream", name, kind, values:
            stream = context.stream(name, kind)
            for value in values:
                stream.write(value)
        case "log", level, event, fields:
            log(level, event, **fields)
        case "record", fields:
            logging.getLogger().handle(logging.makeLogRecord(fields))
        case "print", name, text:
            getattr(sys, name).write(text)
    return None


def _how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before the action had returned"
    names = {each.value: each.name for each in signal.Signals}
    hint = ", as it is when memory runs out" if code == -signal.SIGKILL else ""
    return f"was ended by {names.get(-code, f'signal {-code}')}{hint}"
