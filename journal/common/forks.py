"""Keeps a forked child away from its parent's connections and locks.

SQLite tracks its file locks per process. A child that inherits an open connection believes that it
holds locks that it does not, even on connections that it opens itself, and can lose commits. So
connections are closed before a fork and opened again on demand. A child also shares each `flock`
with its parent, and would keep it held after the parent's death, so it closes those descriptors.
"""

import os
import threading
import weakref


class ForkAware:
    """The base of objects that must act before or after a fork. Pass each one to `register`."""

    def before_fork(self) -> None: ...
    def after_fork(self, *, in_child: bool) -> None: ...


_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_prepared: list[ForkAware] = []
_private_files: "set[PrivateFile]" = set()
not_forking = threading.RLock()
"""Hold this to change what a child must not inherit half changed."""


def register(aware: ForkAware) -> None:
    """Have an object's methods called around every fork, for as long as the object lives."""
    with not_forking:
        _aware.add(aware)


class PrivateFile:
    """An open file that a forked child does not keep."""

    def __init__(self, path: str, flags: int, mode: int = 0o600) -> None:
        self.descriptor = os.open(path, flags, mode)
        self.is_open = True
        _private_files.add(self)

    def close(self) -> None:
        if self.is_open:
            _private_files.discard(self)
            self.is_open = False
            os.close(self.descriptor)


def _before() -> None:
    not_forking.acquire()
    _prepared[:] = _aware
    for aware in _prepared:
        aware.before_fork()


def _after(*, in_child: bool) -> None:
    while in_child and _private_files:
        _private_files.pop().close()
    while _prepared:
        _prepared.pop().after_fork(in_child=in_child)
    not_forking.release()


os.register_at_fork(
    before=_before,
    after_in_parent=lambda: _after(in_child=False),
    after_in_child=lambda: _after(in_child=True),
)
