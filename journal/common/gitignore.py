"""Keeping our own files out of git and jj, which read the same lists of patterns."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def literal(name: str) -> str:
    """Return a pattern that matches this text. A line end, which no pattern can hold, becomes `?`."""
    return re.sub(r"[\r\n]", "?", re.sub(r"[][*?\\!# ]", r"\\\g<0>", name))


def ignore_in(folder: Path, patterns: Iterable[str]) -> Path:
    """Add patterns to a folder's `.gitignore`, and return that file."""
    _add_lines(file := folder / ".gitignore", patterns)
    return file


def exclude(folder: Path, patterns: Iterable[str]) -> None:
    """Add patterns to the untracked `info/exclude` of this user's repository around a folder, if any."""
    with suppress(OSError):
        for root in (folder, *folder.parents):
            # Some tools leave an empty `.git`, which is no repository.
            if (git := _git_folder(root)) is not None and (git / "HEAD").exists():
                if git.stat().st_uid == os.geteuid():  # Another user's symlinks could redirect us.
                    (git / "info").mkdir(exist_ok=True)
                    _add_lines(git / "info/exclude", patterns)
                return


def _git_folder(root: Path) -> Path | None:
    """Return the folder that all working copies of a repository share, if `root` is the top of one."""
    if (repository := root / ".jj/repo").exists():
        if repository.is_file():
            repository = _follow(repository)
        return _follow(repository / "store/git_target")
    if (git := root / ".git").is_file():
        git = _follow(git)
        return _follow(git / "commondir") if (git / "commondir").exists() else git
    return git if git.is_dir() else None


def _follow(pointer: Path) -> Path:
    return pointer.parent / os.fsdecode(pointer.read_bytes()).removeprefix("gitdir:").strip()


def _add_lines(file: Path, lines: Iterable[str]) -> None:
    held = b""
    with suppress(FileNotFoundError):
        held = file.read_bytes()
    if missing := [line for line in map(os.fsencode, lines) if line not in held.splitlines()]:
        with file.open("ab") as end:
            end.write(
                b"\n".join([b"", *missing, b""] if held and not held.endswith(b"\n") else [*missing, b""])
            )
