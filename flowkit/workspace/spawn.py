"""The guarded process service."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from flowkit.workspace.guard import Guard, StrPath
from flowkit.workspace.processes import Command, Finished
from journal.common.durations import Duration, seconds


class SpawnOptions(TypedDict, total=False):
    """`cwd` starts at the workspace, `env` adds variables, and `check=False` accepts any exit status."""

    cwd: StrPath
    env: Mapping[str, str]
    input: str | bytes
    timeout: Duration | None
    check: bool


class Spawner:
    """Programs, under `proc:spawn`. The resource is the command line, quoted as for a shell.

    Variables can change what a program does, so each one that is set needs `proc:spawn:$NAME`. What
    a program does once it has started is not guarded.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def run(self, argv: Sequence[StrPath], **options: Unpack[SpawnOptions]) -> Finished:
        """Run a program to its end. Raises `CommandFailed` or `CommandTimedOut`."""
        return self._checked_command(argv, options).run()

    async def arun(self, argv: Sequence[StrPath], **options: Unpack[SpawnOptions]) -> Finished:
        """Like `run`. Cancelling the task kills the program and its children."""
        return await self._checked_command(argv, options).arun()

    def _checked_command(self, argv: Sequence[StrPath], options: SpawnOptions) -> Command:
        if isinstance(argv, str) or not argv:
            raise TypeError("argv must be a list of the program and its arguments, as in ['make', 'all']")
        if unknown := options.keys() - SpawnOptions.__annotations__.keys():
            raise TypeError(
                f"{min(unknown)} is not one of the options: {', '.join(SpawnOptions.__annotations__)}"
            )
        guard = self._guard
        program, *arguments = [os.fspath(word) for word in argv]
        cwd = guard.resolve(options.get("cwd", "."))
        if not cwd.is_relative_to(guard.root):
            guard.require_path("fs:read", cwd, folder=True)
        name = program
        if "/" in program:
            # One name for the file, whatever `cwd` and `..` say. Links stay, for virtual environments.
            is_relative, program = not program.startswith("/"), os.path.normpath(cwd / program)
            inside = is_relative and Path(program).is_relative_to(guard.root)
            name = f"./{guard.name_of(Path(program))}" if inside else program
        guard.require("proc:spawn", shlex.join([name, *arguments]))
        for variable in options.get("env", ()):
            guard.require("proc:spawn", f"${variable}")
        data, timeout = options.get("input", b""), options.get("timeout")
        return Command(
            [program, *arguments],
            cwd,
            env=options.get("env"),
            input=data.encode() if isinstance(data, str) else data,
            timeout=None if timeout is None else seconds(timeout),
            check=options.get("check", True),
        )
