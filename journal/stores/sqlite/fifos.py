"""Ringing topics across processes, with a FIFO for each topic.

Waiters open the topic's FIFO and sleep until it is readable. A writer renames it and writes a byte
that nobody reads, so all who hold it wake, and whoever comes later makes a new one. Renaming comes
first so that a writer never removes a FIFO without ringing it. With nobody waiting, a ring costs one
look for the file.
"""

import os
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from zlib import crc32

from journal.common.forks import PrivateFile
from journal.stores.sqlite.folder import Folder


def ring(folder: Folder, topics: Iterable[str]) -> None:
    for topic in topics:
        path = folder.path_of(_name_of(topic))
        if not os.access(path, os.F_OK):
            continue
        rung = f"{path}.{os.getpid()}.{threading.get_ident()}"
        try:
            os.rename(path, rung)  # noqa: PTH104
        except OSError:
            continue
        with suppress(OSError):  # Opening fails if every waiter has left.
            descriptor = os.open(rung, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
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
        self._fifos: list[PrivateFile] = []

    def arm(self) -> list[int]:
        self.close()
        if self._folder is not None:
            for name in self._names:
                with suppress(OSError):
                    self._fifos.append(self._folder.open_fifo(name))
        return [fifo.descriptor for fifo in self._fifos]

    def close(self) -> None:
        while self._fifos:
            self._fifos.pop().close()


@lru_cache(maxsize=4096)
def _name_of(topic: str) -> str:
    # Other versions use these names too. Two topics that share one only cause a needless wake-up.
    return f"bell-{crc32(topic.encode(errors='surrogatepass')):08x}"
