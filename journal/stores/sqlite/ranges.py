"""Locks on byte ranges that belong to one open file, and not to the whole process.

These are Linux's open file description locks. They conflict with the POSIX locks that SQLite takes,
even within one process, and closing another descriptor of the same file does not drop them. Where the
system has none, every lock here is granted and none is ever found taken.
"""

import errno
import fcntl
import struct
import sys
from functools import lru_cache
from typing import NamedTuple

from journal.common.forks import PrivateFile

_FLOCK = struct.Struct("hhqqi4x")
_UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Range(NamedTuple):
    """Some bytes of a file. They may lie beyond its end."""

    start: int
    length: int = 1


EVERYTHING = Range(0, 0)


def lock(file: PrivateFile, range: Range, *, exclusive: bool = False) -> bool:
    """Take a lock, or change the kind of one that this file holds. Return false if another is in the way."""
    try:
        _call(file, _request(range, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK))
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(file: PrivateFile, range: Range) -> None:
    """Give up whatever this file holds in a range."""
    _call(file, _request(range, fcntl.F_UNLCK))


def is_locked(file: PrivateFile, range: Range) -> bool:
    """Return whether anyone but this open file holds a lock in a range."""
    answer = _call(file, _request(range, fcntl.F_WRLCK), only_ask=True)
    return answer is not None and _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK


@lru_cache(maxsize=256)
def _request(range: Range, kind: int) -> bytes:
    return _FLOCK.pack(kind, 0, *range, 0)


def _call(file: PrivateFile, request: bytes, *, only_ask: bool = False) -> bytes | None:
    if sys.platform == "linux":
        try:
            return fcntl.fcntl(file.descriptor, fcntl.F_OFD_GETLK if only_ask else fcntl.F_OFD_SETLK, request)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    return None
