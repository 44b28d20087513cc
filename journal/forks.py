"""Keeps a forked child away from its parent's connections and locks.

SQLite tracks its file locks per process. A child that inherits an open connection believes that it
holds locks that it does not, even on connections that it opens itself, and can lose commits. So
connections are closed before a fork and opened again on demand. A child also shares each `flock`
with its parent, and would keep it held after the parent's death, so it closes those descriptors.
"""

import os
import threading
import weakref
from typing import Protocol


class ForkAware(Protocol):
    """Something that must put itself in order around a fork."""

    def before_fork(self) -> None: ...
    def after_fork(self, *, in_child: bool) -> None: ...


_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_prepared: list[ForkAware] = []
_private_descriptors: set[int] = set()
_forking = threading.RLock()


def register(aware: ForkAware) -> None:
    """Have it told of every fork, for as long as it lives."""
    with _forking:
        _aware.add(aware)


class PrivateFile:
    """An open file that a forked child does not keep."""

    def __init__(self, path: str, flags: int, mode: int = 0o600) -> None:
        self._pid = os.getpid()
        self.descriptor = os.open(path, flags, mode)
        _private_descriptors.add(self.descriptor)

    @property
    def is_open(self) -> bool:
        return self._pid == os.getpid()

    def close(self) -> None:
        if self.is_open:
            self._pid = 0
            _private_descriptors.discard(self.descriptor)
            os.close(self.descriptor)


def _before() -> None:
    _forking.acquire()
    _prepared[:] = _aware
    for aware in _prepared:
        aware.before_fork()


def _after(*, in_child: bool) -> None:
    while in_child and _private_descriptors:
        os.close(_private_descriptors.pop())
    while _prepared:
        _prepared.pop().after_fork(in_child=in_child)
    _forking.release()


os.register_at_fork(
    before=_before,
    after_in_parent=lambda: _after(in_child=False),
    after_in_child=lambda: _after(in_child=True),
)
