"""Proving that a process has died: a `flock` that it holds for life, on a file of its own.

Process ids are reused and differ between containers, so they prove nothing. Taking the lock proves
death only if it is on the very file that the holder locked, under the same kernel. In every other
case the answer is "unknown", and the holder's lease decides.

The file also names the holder's process, so that on Linux a busy one can be told from a stopped one.
"""

import fcntl
import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

from journal.common.forks import PrivateFile

_NAME = re.compile(r"life-[0-9a-f]{16}")


class Folder(Protocol):
    """Where the files of liveness locks are kept."""

    def path_of(self, name: str) -> str: ...
    def open_file(self, name: str) -> PrivateFile: ...


class TemporaryFolder:
    """This machine's temporary folder, for a journal that has no folder of its own."""

    def path_of(self, name: str) -> str:
        import tempfile  # Slow to import.

        return f"{tempfile.gettempdir()}/flowsquare-{name}"

    def open_file(self, name: str) -> PrivateFile:
        return PrivateFile(self.path_of(name), os.O_RDWR | os.O_CREAT | os.O_EXCL)


class LivenessLock:
    """A file that this process keeps locked for as long as it lives, so that others can prove its death."""

    def __init__(self, folder: Folder | None) -> None:
        self.proof = ""
        """What to give `has_died`; empty if no file could be made, so that nobody will be able to tell."""
        self._file: PrivateFile | None = None
        if folder is not None:
            name = f"life-{os.urandom(8).hex()}"
            with suppress(OSError):
                self._path = Path(folder.path_of(name))
                self._file = folder.open_file(name)
                fcntl.flock(self._file.descriptor, fcntl.LOCK_EX)
                self.proof = _proof_of(name, self._file)
                os.write(self._file.descriptor, f"{os.getpid()} {_status_of(os.getpid())[1]}".encode())

    def abandon(self) -> None:
        """Release the lock as a process that dies would. The file stays, as the proof."""
        if self._file is not None and self._file.is_open:
            self._file.close()

    def close(self) -> None:
        if self._file is not None and self._file.is_open:
            with suppress(OSError):
                self._path.unlink()
            self._file.close()


class LivenessLocks:
    """The part of every store that makes liveness locks, and judges those of other processes."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder

    def take(self) -> LivenessLock:
        return LivenessLock(self._folder)

    def has_died(self, proof: str) -> bool:
        name = proof.partition(" ")[0]
        if self._folder is None or not _NAME.fullmatch(name):
            return False
        try:
            with closing(PrivateFile(self._folder.path_of(name), os.O_RDONLY)) as file:
                # Shared, so that two who ask at once do not take each other for the holder.
                fcntl.flock(file.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return _proof_of(name, file) == proof
        except OSError:
            return False

    def is_running(self, proof: str) -> bool | None:
        """Return false for a stopped or zombie process, and `None` if its state cannot be seen from here."""
        name = proof.partition(" ")[0]
        if self._folder is None or not _NAME.fullmatch(name):
            return None
        with (
            suppress(OSError, ValueError),
            closing(PrivateFile(self._folder.path_of(name), os.O_RDONLY)) as file,
        ):
            pid, born = os.pread(file.descriptor, 64, 0).decode().split()
            state, really_born = _status_of(int(pid))
            # That our own process is at work says nothing about another engine in it.
            if _proof_of(name, file) == proof and born == really_born and int(pid) != os.getpid():
                return state not in "TtZX"
        return None

    def remove_stale(self, proof: str) -> None:
        if self._folder is not None and self.has_died(proof):
            with suppress(OSError):
                Path(self._folder.path_of(proof.partition(" ")[0])).unlink()


def _status_of(pid: int) -> tuple[str, str]:
    """Return a process's state, and its start time, which tells it from another with the same id."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]


def _proof_of(name: str, file: PrivateFile) -> str:
    status = os.fstat(file.descriptor)
    return f"{name} {status.st_dev}:{status.st_ino} {os.uname().nodename}"
