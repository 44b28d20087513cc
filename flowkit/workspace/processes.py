"""Running a program in a process group of its own, so that giving up on it ends its children too."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from flowkit.workspace.errors import CommandFailed, CommandTimedOut


class Finished(Struct, frozen=True):
    """How a program ended. A negative `exit_code` is the signal that ended it."""

    exit_code: int
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        """What it wrote to its standard output, as UTF-8."""
        return self.stdout.decode(errors="replace")


@dataclass(frozen=True)
class Command:
    """A program to run. No shell reads `argv`, and `env` is added to this process's environment."""

    argv: Sequence[str]
    cwd: Path
    env: Mapping[str, str] | None = None
    input: bytes = b""
    timeout: float | None = None
    check: bool = True

    def run(self) -> Finished:
        """Run it to its end."""
        with subprocess.Popen(self.argv, **self._options()) as process:
            try:
                stdout, stderr = process.communicate(self.input, self.timeout)
            except BaseException as error:
                _kill_group(process.pid)
                if isinstance(error, subprocess.TimeoutExpired):
                    raise CommandTimedOut(self.argv[0], error.timeout) from None
                raise
        return self._checked(Finished(process.returncode, stdout, stderr))

    async def arun(self) -> Finished:
        """Run it to its end, or kill it if the task is cancelled."""
        # Cancelled while it connects the pipes, asyncio would kill the leader alone.
        starting = asyncio.create_task(asyncio.create_subprocess_exec(*self.argv, **self._options()))
        try:
            process = await asyncio.shield(starting)
            async with asyncio.timeout(self.timeout):
                if not self.input and process.stdin:
                    process.stdin.close()  # Python 3.11 leaves it open when there is nothing to send.
                stdout, stderr = await process.communicate(self.input or None)
        except BaseException as error:
            process = await starting  # Raises again if the program could not be started.
            _kill_group(process.pid)
            await process.communicate()
            if isinstance(error, TimeoutError) and self.timeout is not None:
                raise CommandTimedOut(self.argv[0], self.timeout) from None
            raise
        return self._checked(Finished(await process.wait(), stdout, stderr))

    def _options(self) -> dict[str, Any]:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = {**os.environ, **(self.env or {})}
        return {"cwd": self.cwd, "env": env, "start_new_session": True, **pipes}

    def _checked(self, finished: Finished) -> Finished:
        if self.check and finished.exit_code:
            raise CommandFailed(self.argv[0], finished.exit_code, finished.stderr)
        return finished


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
        os.killpg(leader, signal.SIGKILL)
