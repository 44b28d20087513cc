"""Which steps were changing a workspace at the same time, across threads and processes.

A file system does not say who changed a file. So whoever is about to change some paths first claims
them, and a step is not blamed for a change that an overlapping claim explains.

A claim is a file, locked for as long as its owner lives. Its first line describes the claim itself.
Under the folder's lock, a newcomer and each live claim add their first lines to one another. So every
claim learns of every other that overlapped it, however briefly, and no clock is involved.
"""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

import msgspec

from flowkit.workspace.locks import locked
from flowkit.workspace.patterns import PathSet


class Claimant(msgspec.Struct, frozen=True):
    """Someone who may change `paths`, and has since the file system's clock read `since_ns`."""

    name: str
    since_ns: int
    paths: PathSet


class PathClaim(ExitStack):
    """Notice that some paths may change, from now until it is closed. It keeps nobody out."""

    def __init__(self, folder: Path, paths: PathSet) -> None:
        super().__init__()
        folder.mkdir(exist_ok=True)
        self._path = folder / os.urandom(12).hex()
        with locked(folder), ExitStack() as stack:
            others = list(folder.iterdir())
            self._file = stack.enter_context(self._path.open("a+b", buffering=0))
            stack.callback(self._path.unlink, missing_ok=True)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            since_ns = os.fstat(self._file.fileno()).st_ctime_ns
            line = msgspec.json.encode(Claimant(self._path.name, since_ns, paths)) + b"\n"
            self._file.write(line)
            for other in others:
                self._file.write(_exchange_lines(other, line))
            self.push(stack.pop_all())

    def neighbours(self) -> list[Claimant]:
        """Return everyone whose claim has overlapped this one so far."""
        with locked(self._path.parent):
            self._file.seek(0)
            return msgspec.json.Decoder(Claimant).decode_lines(self._file.read())[1:]

    def is_open(self, neighbour: Claimant) -> bool:
        """Say whether a neighbour has yet to close its claim."""
        return self._path.with_name(neighbour.name).exists()


def _exchange_lines(claim: Path, line: bytes) -> bytes:
    """Add a line to a live claim and return its first. A dead owner's claim is removed instead."""
    try:
        with claim.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                first = file.readline()
                file.seek(0, os.SEEK_END)
                file.write(line)
                return first
        claim.unlink()
    except FileNotFoundError:
        pass  # It closed after the folder was listed.
    return b""
