"""The processes in which actions with `process=True` run, each one step at a time.

Each is a new interpreter. A fork of the worker would share its connections, and could inherit a lock that
another thread holds. The standard library's pools are no use here, since they cannot kill one task.
"""

import asyncio
import math
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from contextvars import Context, ContextVar
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from flowkit.engine.runtime.threads import Threads

_IDLE_SECONDS = 60
_EXIT_SECONDS = 5


class StepProcess:
    """One process, under its `supervisor`. It calls `serve` of the module `server` with its channel."""

    def __init__(self, server: str) -> None:
        with ExitStack() as theirs, ExitStack() as ours:
            pairs = [socket.socketpair(), socket.socketpair()]
            self._control_socket, channel = (ours.enter_context(pair[0]) for pair in pairs)
            passed = [theirs.enter_context(pair[1]).fileno() for pair in pairs]
            for end in (*pairs[0], *pairs[1]):
                end.setblocking(True)  # Whatever `socket.setdefaulttimeout` has been told.
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
            program = [sys.executable, *flags, "-P", Path(__file__).with_name("supervisor.py")]
            self._supervisor = subprocess.Popen(
                [*program, *map(str, (os.getpid(), *passed, server, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,  # Ctrl-C is for the worker, which says what becomes of its steps.
            )
            self.channel = Connection(channel.detach())
            ours.pop_all()
        self.is_usable = True
        self.specs: dict[str, object] = {}
        """The `__spec__` that each module had in the worker when it was first needed here."""

    def kill(self) -> None:
        """Have it killed, with all that it started. This returns at once, in any thread."""
        self.is_usable = False
        with suppress(OSError):
            self._control_socket.shutdown(socket.SHUT_WR)

    def end(self) -> int:
        """Let it exit, or else kill it. Block until nothing is left of it, and return its exit code."""
        self.is_usable = False
        with self._control_socket:
            self.channel.close()
            wait([self._control_socket], _EXIT_SECONDS)
            self.kill()
            code = self._control_socket.recv(16)
        supervisors = self._supervisor.wait()
        return int(code) if code else supervisors


class Processes:
    """A worker's slots for processes, and those that it keeps for reuse. Only the loop may call these."""

    def __init__(self, slots: int | None) -> None:
        self._loop = asyncio.get_running_loop()
        self.threads = Threads(self._loop, slots or _cores())
        """Each waits for one process. They have slots of their own, so that other steps keep theirs."""
        self.variable_homes: dict[ContextVar[Any], tuple[str, str] | None] = {}
        self._idle: dict[StepProcess, asyncio.TimerHandle] = {}
        self._ending: set[asyncio.Future[Any]] = set()
        self._is_closed = False

    def take_idle(self) -> StepProcess | None:
        if not self._idle:
            return None
        process, timer = self._idle.popitem()
        timer.cancel()
        return process

    def give_back(self, process: StepProcess) -> None:
        if process.is_usable and not self._is_closed:
            self._idle[process] = self._loop.call_later(_IDLE_SECONDS, self._end, process, context=Context())
        else:
            self._end(process)

    async def close(self) -> None:
        self._is_closed = True
        while process := self.take_idle():
            self._end(process)
        while self._ending:
            await asyncio.wait(self._ending)
        self.threads.close()

    def abandon(self) -> None:
        """Like `close`, once the loop has ended."""
        while process := self.take_idle():
            process.end()
        self.threads.close()

    def _end(self, process: StepProcess) -> None:
        self._idle.pop(process, None)
        self._ending.add(ending := self.threads.start(process.end))
        ending.add_done_callback(self._ending.discard)


def _cores() -> int:
    """Count those that this process may use. A container's quota may be worth fewer than it can see."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
