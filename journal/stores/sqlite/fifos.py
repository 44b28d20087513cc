"""Ringing topics across processes, with a FIFO for each topic.

Waiters open the topic's FIFO and sleep until it is readable. A writer renames it and writes a byte
that nobody reads, so all who hold it wake, and whoever comes later makes a new one. Renaming comes
first so that a writer never removes a FIFO without ringing it. With nobody waiting, a ring costs one
look for the file.

A program that reads every file in a folder blocks on a FIFO until it is rung. So waiters ring their own
when these have grown old, and remove those that nobody holds.
"""

import errno
import glob
import os
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from zlib import crc32

from journal.common.forks import PrivateFile
from journal.core import watch
from journal.stores.sqlite.folder import Folder

_WRITE = os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW


def ring(folder: Folder, topics: Iterable[str]) -> None:
    for topic in topics:
        if os.access(path := folder.path_of(_name_of(topic)), os.F_OK):
            _ring(path)


def remove_abandoned(folder: Folder) -> None:
    """Remove the FIFOs that killed waiters have left."""
    _remove_unused(glob.iglob(f"{glob.escape(folder.path_of('bell-'))}????????"))  # noqa: PTH207


def _remove_unused(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            os.close(os.open(path, _WRITE))
        except OSError as error:
            if error.errno == errno.ENXIO:
                _ring(path)  # A waiter may have come since.


def _ring(path: str) -> None:
    rung = f"{path}.{os.getpid()}.{threading.get_ident()}"
    try:
        os.rename(path, rung)  # noqa: PTH104
    except OSError:
        return
    with suppress(OSError):  # Opening fails if every waiter has left.
        descriptor = os.open(rung, _WRITE)
        try:
            os.write(descriptor, b"!")
        finally:
            os.close(descriptor)
    with suppress(OSError):
        os.unlink(rung)  # noqa: PTH108


class FifoListener:
    def __init__(self, folder: Folder | None, topics: Collection[str]) -> None:
        self._folder = folder
        self._names = {_name_of(topic) for topic in topics}
        self._fifos: dict[str, PrivateFile] = {}

    def arm(self) -> list[int]:
        for path, fifo in self._fifos.items():
            status = os.fstat(fifo.descriptor) if fifo.is_open else None
            if status and status.st_nlink and abs(time.time() - status.st_ctime) >= watch.RECHECK_SECONDS:
                _ring(path)
            fifo.close()
        self._fifos = {}
        if self._folder is not None:
            for name in self._names:
                with suppress(OSError):
                    self._fifos[self._folder.path_of(name)] = self._folder.open_fifo(name)
        return [fifo.descriptor for fifo in self._fifos.values()]

    def close(self) -> None:
        for fifo in self._fifos.values():
            fifo.close()
        _remove_unused(self._fifos)
        self._fifos = {}


@lru_cache(maxsize=4096)
def _name_of(topic: str) -> str:
    # Other versions use these names too. Two topics that share one only cause a needless wake-up.
    return f"bell-{crc32(topic.encode(errors='surrogatepass')):08x}"
