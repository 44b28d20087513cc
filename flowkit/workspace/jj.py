"""The guarded Jujutsu service."""

import shutil
from pathlib import Path

from flowkit.workspace.guard import Guard, StrPath
from flowkit.workspace.processes import Command
from flowkit.workspace.twins import in_thread


class Jj:
    """The workspace's repository, under `jj:<operation>`. Each method has an `a`-prefixed twin.

    The resource is the workspace, as `.` or by its whole path, unless a method says otherwise.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def root(self) -> Path:
        """Return the root of the working copy."""
        return Path(self._run("root", "root").removesuffix("\n"))

    def status(self) -> str:
        """Return jj's summary of the working copy."""
        return self._run("status", "status")

    def operation(self) -> str:
        """Return the id of the latest operation, for `op_restore`. Needs `jj:status`."""
        return self._run("status", "operation", "log", "--limit=1", "--no-graph", "--template=id")

    def diff(self, from_: str = "@-", to: str = "@") -> str:
        """Return the changes between two revisions, in Git's format."""
        return self._run("diff", "diff", "--git", f"--from={from_}", f"--to={to}")

    def snapshot(self) -> str:
        """Record the working copy, and return a commit id for `restore` or `diff`."""
        return self._run("snapshot", "log", "--revisions=@", "--no-graph", "--template=commit_id")

    def restore(self, revision: str) -> None:
        """Make the working copy's files those of a revision."""
        self._run("restore", "restore", f"--from={revision}")

    def op_restore(self, operation: str) -> None:
        """Take the whole repository back to an operation."""
        self._run("op-restore", "operation", "restore", "--", operation)

    def revert(self, revision: str) -> None:
        """Undo a revision, with a new commit beneath the working copy."""
        self._run("revert", "revert", f"--revisions={revision}", "--insert-before=@")

    def workspace_add(self, name: str, path: StrPath) -> None:
        """Make another working copy. The resource is its path, which also needs `fs:write`."""
        real = self._guard.resolve(path)
        self._guard.require_path("jj:workspace-add", real)
        self._guard.require_file("write", real, folder=True)
        self._jj("workspace", "add", f"--name={name}", "--", str(real))

    def workspace_forget(self, name: str) -> None:
        """Stop tracking a working copy, and leave its files. The resource is its name."""
        self._guard.require("jj:workspace-forget", name)
        self._jj("workspace", "forget", "--", name)

    aroot = in_thread(root)
    astatus = in_thread(status)
    aoperation = in_thread(operation)
    adiff = in_thread(diff)
    asnapshot = in_thread(snapshot)
    arestore = in_thread(restore)
    aop_restore = in_thread(op_restore)
    arevert = in_thread(revert)
    aworkspace_add = in_thread(workspace_add)
    aworkspace_forget = in_thread(workspace_forget)

    def _run(self, operation: str, *arguments: str) -> str:
        self._guard.require_path(f"jj:{operation}", self._guard.root, folder=True)
        return self._jj(*arguments)

    def _jj(self, *arguments: str) -> str:
        if not shutil.which("jj"):
            raise FileNotFoundError("jj is not on PATH: install Jujutsu to use step().jj")
        return Command(["jj", "--no-pager", "--color=never", *arguments], self._guard.root).run().text
