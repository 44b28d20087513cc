"""The guarded Jujutsu service."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from flowkit.workspace.async_methods import in_thread
from flowkit.workspace.errors import CapabilityDenied
from flowkit.workspace.guard import Guard, StrPath
from flowkit.workspace.processes import Command
from journal.common.journal_files import SIDE_FILES, is_journal
from journal.common.terminal import one_line


class Jj:
    """The workspace's repository, under `jj:<operation>`. Each method has an `a`-prefixed twin.

    The resource is the workspace, as `.` or by its whole path, unless a method says otherwise.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def root(self) -> Path:
        """Return the root of the working copy."""
        return Path(self._authorized_repository("root").run("root").removesuffix("\n"))

    def status(self) -> str:
        """Return jj's summary of the working copy."""
        return self._authorized_repository("status").run("status")

    def operation(self) -> str:
        """Return the id of the latest operation, for `op_restore`. Needs `jj:status`."""
        return self._authorized_repository("status").run(
            "operation", "log", "--limit=1", "--no-graph", "--template=id"
        )

    def diff(self, from_: str = "@-", to: str = "@") -> str:
        """Return the changes between two revisions, in Git's format."""
        return self._authorized_repository("diff").run("diff", "--git", f"--from={from_}", f"--to={to}")

    def snapshot(self) -> str:
        """Record the working copy, and return a commit id for `restore` or `diff`."""
        return self._authorized_repository("snapshot").run(
            "log", "--revisions=@", "--no-graph", "--template=commit_id"
        )

    def restore(self, revision: str) -> None:
        """Make the working copy's files those of a revision."""
        jj = self._authorized_repository("restore")
        jj.run("restore", f"--from={revision}", *([f"~({jj.journals})"] if jj.journals else []))

    def op_restore(self, operation: str) -> None:
        """Take the whole repository back to an operation."""
        jj = self._authorized_repository("op-restore")
        jj.refuse_journals("jj:op-restore", f"--at-operation={operation}", "file", "list")
        jj.run("operation", "restore", "--", operation)

    def revert(self, revision: str) -> None:
        """Undo a revision, with a new commit beneath the working copy."""
        jj = self._authorized_repository("revert")
        jj.refuse_journals(
            "jj:revert", "log", f"--revisions={revision}", "--no-graph", "--template=''", "--name-only"
        )
        jj.run("revert", f"--revisions={revision}", "--insert-before=@")

    def workspace_add(self, name: str, path: StrPath) -> None:
        """Make another working copy. The resource is its path, which also needs `fs:write`."""
        real = self._guard.resolve(path)
        self._guard.require_file("write", real, folder=True)
        self._guard.require_path("jj:workspace-add", real)
        _Repository(self._guard.root).run("workspace", "add", f"--name={name}", "--", str(real))

    def workspace_forget(self, name: str) -> None:
        """Stop tracking a working copy, and leave its files. The resource is its name."""
        self._guard.require("jj:workspace-forget", name)
        _Repository(self._guard.root).run("workspace", "forget", "--", name)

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

    def _authorized_repository(self, operation: str) -> "_Repository":
        self._guard.require_path(f"jj:{operation}", self._guard.root, folder=True)
        return _Repository(self._guard.root)


class _Repository:
    """Runs jj so that it records files of any size, and no journal."""

    def __init__(self, folder: Path) -> None:
        if not shutil.which("jj"):
            raise FileNotFoundError("jj is not on PATH: install Jujutsu to use step().jj")
        self.journals = ""
        """A fileset of the working copy's journals and their side files. It is empty if there are none."""
        self._folder = folder
        self._options = ["--no-pager", "--color=never"]
        if root := next((each for each in (folder, *folder.parents) if (each / ".jj").is_dir()), None):
            self._options.append("--config=snapshot.max-new-file-size=0")  # Zero means no limit.
            names = (
                f"{path.relative_to(root)}{side}" for path in _journals_in(root) for side in ("", *SIDE_FILES)
            )
            self.journals = " | ".join(f"root:{_quoted(name)}" for name in names)
        if self.journals:
            tracked = f"({self.run('config', 'get', 'snapshot.auto-track').strip()}) ~ ({self.journals})"
            self._options.append(f"--config=snapshot.auto-track={_quoted(tracked)}")
            if self.run("--ignore-working-copy", "file", "list", self.journals):
                self.run("file", "untrack", self.journals)

    def run(self, *arguments: str) -> str:
        return Command(["jj", *self._options, *arguments], self._folder).run().text

    def refuse_journals(self, operation: str, *listing: str) -> None:
        """Raise if a command that lists files finds a journal's among them."""
        if self.journals and (found := self.run(*listing, self.journals).strip()):
            fix = f"that would roll back {found.splitlines()[0]}: use `restore`, which leaves journals alone"
            raise CapabilityDenied(operation, ".", "journal", one_line(fix))


def _journals_in(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in (".git", ".jj")]
        yield from filter(is_journal, (Path(folder, name) for name in files))


def _quoted(text: str) -> str:
    """Return text as a string of both jj's filesets and TOML."""
    return json.dumps(text, ensure_ascii=False)
