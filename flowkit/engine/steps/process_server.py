"""What runs inside a step's process: it loads and runs one action's code after another.

The worker sends `load` and then `run`. Each is answered with `returned` or `raised`. While the code runs it
may send `asks`, and the worker answers those in the same way. `in_process` is the worker's side.
"""

import asyncio
import faulthandler
import inspect
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, Self

from flowkit.definition.nodes import Node, runtime_in_use
from flowkit.definition.portable import (
    IMPORTED_SCRIPT,
    SCRIPT,
    Packer,
    pack_error,
    refuse_node,
    unpack,
    unpack_error,
)
from flowkit.definition.runtime import STEP_PROCESS, Step, step_in_progress
from flowkit.engine.logs import step_logger
from flowkit.engine.steps.stream_secrets import refuse_short_secret
from flowkit.errors import DeclarationError, Defect, PlanError
from flowkit.values.masking import remember_secret, revealed_secrets
from journal.common.cleanup import cleanup_manager

_PLAIN = (str, int, float, bool, type(None))


@dataclass(frozen=True)
class WorkerEnvironment:
    """The worker's process-wide state when a step begins, which the step's process copies."""

    folder: Path
    environment: dict[str, str]
    search_path: list[str]
    arguments: list[str]
    modules: dict[str, tuple[str | None, str | None]]
    """The file and the package of each that is needed."""
    secrets: dict[str, str]
    redirected: list[str]
    """Which of `stdout` and `stderr` the worker has replaced, as a notebook does."""
    log_level: int | None

    @classmethod
    def capture(cls, modules: Mapping[str, ModuleType]) -> Self:
        root = logging.getLogger()
        return cls(
            Path.cwd(),
            dict(os.environ),
            sys.path,
            sys.argv,
            {name: (vars(each).get("__file__"), each.__package__) for name, each in modules.items()},
            revealed_secrets(),
            [name for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")],
            root.level if root.handlers else None,
        )

    def apply(self) -> None:
        os.chdir(self.folder)
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment, **{STEP_PROCESS: str(os.getpid())})
        sys.path[:], sys.argv[:] = self.search_path, self.arguments
        for value, name in self.secrets.items():
            remember_secret(name, value)
        for name, (file, package) in self.modules.items():
            if name == SCRIPT and file and sys.modules[SCRIPT].__name__ == SCRIPT:
                _run_as_module(file, package, IMPORTED_SCRIPT, SCRIPT)
            try:
                import_module(name)
            except ModuleNotFoundError as error:  # The worker has loaded it by its path.
                if not (file and f"{name}.".startswith(f"{error.name}.")):
                    raise
                _run_as_module(file, package, name)


def serve(descriptor: int) -> None:
    """Handle the worker's requests until it closes the connection."""
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A kill must not take what was printed before it.
    with Connection(descriptor) as connection, asyncio.Runner() as runner, suppress(EOFError, OSError):
        channel = _Channel(connection)
        while True:
            match connection.recv():
                case "load", name, worker_environment, data:
                    step = _StepInProcess(name, channel, worker_environment)
                    channel.send(*outcome_of(partial(step.load, data), name))
                    del data
                case _:
                    run = partial(Context().run, step.run, runner)
                    channel.send(*outcome_of(run, f"the result of {name}"))


def outcome_of(function: Callable[[], object], what: str) -> tuple[str, bytes]:
    try:
        return "returned", Packer().pack(function(), what)
    except BaseException as error:
        return "raised", pack_error(error)


class _Channel:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.process = os.getpid()
        self._secrets_sent = 0

    def send(self, kind: str, data: bytes) -> None:
        """Send a message, after the secrets that have been revealed here, which it might hold."""
        if os.getpid() != self.process:  # This is a fork that the code made, which must not answer too.
            os._exit(0)
        secrets = revealed_secrets()
        self.connection.send((kind, data, secrets if len(secrets) > self._secrets_sent else {}))
        self._secrets_sent = len(secrets)


class _StepInProcess:
    """What `step()` returns here. The worker's `StepContext` does the work. See `Step` for the meanings."""

    interrupted = False

    def __init__(self, name: str, channel: _Channel, worker_environment: WorkerEnvironment) -> None:
        self._name = name
        self._channel = channel
        self._worker_environment = worker_environment
        self._job: list[Any] = []
        self._lock = threading.RLock()
        self._is_worker_listening = False

    def load(self, data: bytes) -> None:
        self._worker_environment.apply()
        try:
            self._job = list(unpack(data))
        except AttributeError as error:
            message = (
                f"{self._name} needs something that its process cannot import ({error}): "
                "define it at the top level of a module, outside any `__main__` guard"
            )
            raise PlanError("not_portable", message) from None

    def run(self, runner: asyncio.Runner) -> object:
        for variable, value in self._job.pop().items():
            variable.set(value)
        step_in_progress.set(self)  # type: ignore[arg-type]
        runtime_in_use.set(_NoNodes())
        with self._connected_to_worker():
            value = self._job.pop()()
            return runner.run(_awaited(value), context=copy_context()) if _is_coroutine(value) else value

    def __getattr__(self, name: str) -> object:
        if not isinstance(getattr(Step, name, None), property):
            raise AttributeError(f"`step()` has no {name!r}")
        setattr(self, name, value := self.ask("get", name))
        return value

    @cached_property
    def log(self) -> object:
        def send(level: str, event: object, fields: dict[str, Any]) -> None:
            self.ask("log", level, str(event), _as_plain(fields))

        return step_logger(send).bind(run=self.run_id, step=self._name, attempt=self.attempt)

    def emit(self, progress: object) -> None:
        self.ask("call", "emit", [progress])

    def require(self, operation: str, resource: str) -> None:
        self.ask("call", "require", [operation, resource])

    def after_commit(self, function: object) -> None:
        self.ask("get", "tx")

    def stream(self, name: str, type: object = None) -> "_Stream":
        send = partial(self.ask, "stream", name, type)
        send([])
        return _Stream(name, send)

    def resource(self, kind: type) -> NoReturn:
        raise DeclarationError(
            f"{self._name} has process=True, and the engine's {kind.__name__} stays in the worker: "
            "make one inside the action, or in a function with `functools.cache`"
        )

    def ask(self, *question: object) -> Any:
        data = Packer().pack(question, f"what {self._name} gave to `step()`")
        if os.getpid() == self._channel.process:
            with self._lock:
                if self._is_worker_listening:
                    self._is_worker_listening = (
                        False  # A signal handler or a `__del__` may ask in the middle.
                    )
                    try:
                        self._channel.send("asks", data)
                        kind, data = self._channel.connection.recv()
                    finally:
                        self._is_worker_listening = True
                    if kind == "raised":
                        raise unpack_error(data)
                    return unpack(data)
        raise _WorkerNotListening(
            f"`step()` of {self._name} works only in its own process, and until the action returns"
        )

    @cleanup_manager
    def _connected_to_worker(self) -> Iterator[None]:
        root, level = logging.getLogger(), self._worker_environment.log_level
        with ExitStack() as stack:
            for name in self._worker_environment.redirected:
                redirect = redirect_stdout if name == "stdout" else redirect_stderr
                stack.enter_context(redirect(_Output(self, name)))  # type: ignore[type-var]
            if level is not None and not root.handlers:
                root.setLevel(level)
                root.addHandler(handler := _LogHandler(self))
                stack.callback(root.removeHandler, handler)
            self._is_worker_listening = True
            try:
                yield
            finally:
                with self._lock:
                    self._is_worker_listening = False
                with suppress(OSError, ValueError, AttributeError):
                    sys.__stdout__.flush()  # type: ignore[union-attr]


class _WorkerNotListening(Defect):
    pass


class _Stream:
    def __init__(self, name: str, send: Callable[[list[object]], object]) -> None:
        self._name = name
        self._send = send

    def write(self, value: object) -> None:
        refuse_short_secret(value, f"an item of the stream {self._name!r}")  # The worker gets only a copy.
        self._send([value])

    async def drain(self) -> None:
        """`write` itself has waited."""


class _Output:
    """Prints to the worker's `sys.stdout` or `sys.stderr`, or failing that to the file beneath."""

    def __init__(self, step: _StepInProcess, name: str) -> None:
        self._step, self._name, self._file = step, name, getattr(sys, name)

    def write(self, text: str) -> int:
        try:
            self._step.ask("print", self._name, text)
        except _WorkerNotListening:
            self._file.write(text)
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)


class _LogHandler(logging.Handler):
    def __init__(self, step: _StepInProcess) -> None:
        super().__init__()
        self._step = step

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # This puts the message and the traceback into the record, as text.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            self._step.ask("record", _as_plain(fields))
        except Exception:
            self.handleError(record)


class _NoNodes:
    def run(self, node: Node[Any]) -> NoReturn:
        refuse_node(node.name)

    async def arun(self, node: Node[Any]) -> NoReturn:
        refuse_node(node.name)


def _is_coroutine(value: object) -> bool:
    if isinstance(value, Node):
        refuse_node(value.name)
    return inspect.iscoroutine(value)


async def _awaited(work: Any) -> object:
    """The loop is kept, as modules may have clients on it, but no task may run on into the next step."""
    try:
        return await work
    finally:
        left = asyncio.all_tasks() - {asyncio.current_task()}
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)


def _as_plain(fields: dict[str, Any]) -> dict[str, object]:
    return {name: value if type(value) in _PLAIN else repr(value) for name, value in fields.items()}


def _run_as_module(file: str, package: str | None, *names: str) -> None:
    module = ModuleType(names[0])
    module.__file__, module.__package__ = file, package
    sys.modules.update(dict.fromkeys(names, module))
    exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
