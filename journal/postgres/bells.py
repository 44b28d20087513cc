"""Waking other processes with NOTIFY.

However many watches a journal has, one thread listens for them all on one connection, and passes each
ring on through a pipe. Whoever may have missed a ring, while that connection was down, is rung anyway.

A NOTIFY wakes the server process of every listener in the database, whatever its channels. So whoever
listens to a channel shares an advisory lock of that number, and a ring that finds it free is not sent.

Through a pooler or on a standby nobody can listen. There the thread polls the journal's head row, which
every commit that rings also updates, and rings all watches when the row has changed.
"""

import os
import select
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress

from journal.errors import JournalError
from journal.postgres.connection import Connection, Dropped
from journal.postgres.dialect import Statement, bind
from journal.postgres.pool import Pool

_PATIENCE_SECONDS = 2.0
_RECONNECT_SECONDS = 0.25
_POLL_SECONDS = 0.1

_CHANNEL = "journal_"
_RING = f"SELECT pg_notify('{_CHANNEL}' || ?, ?) WHERE NOT pg_try_advisory_xact_lock(?)"


class _Pipe:
    """Readable once rung. It may be rung from any thread, even after it has been closed."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        self._lock = threading.Lock()
        self._closed = False

    def ring(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if not self._closed:
                os.write(self._writing, b"!")

    def arm(self) -> list[int]:
        with suppress(BlockingIOError):
            os.read(self._reading, 1 << 16)
        return [self._reading]

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                os.close(self._reading)
                os.close(self._writing)


class ChannelListener(_Pipe):
    def __init__(self, channels: set[int], leave: "Callable[[ChannelListener], None]") -> None:
        super().__init__()
        self.channels = channels
        self.handed_over = threading.Event()
        self._leave = leave

    def close(self) -> None:
        self._leave(self)
        super().close()


class Bells:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._sender = os.urandom(8).hex()
        self._listeners: set[ChannelListener] = set()
        self._lock = threading.Lock()
        self._changed: _Pipe | None = None
        self._closed = False

    def rings(self, topics: Collection[str]) -> list[Statement]:
        """Return the statements that ring topics. The journal rings its own watches, so we pass ours over."""
        channels = map(self._pool.address.channel, topics)
        return [bind(_RING, (channel, self._sender, channel)) for channel in channels]

    def listen(self, topics: Collection[str]) -> ChannelListener:
        listener = ChannelListener({*map(self._pool.address.channel, topics)}, self._listeners.discard)
        if topics:
            with self._lock:
                self._listeners.add(listener)
                if self._changed is None:
                    self._changed = _Pipe()
                    threading.Thread(
                        target=self._serve, args=[self._changed], name="journal-listen", daemon=True
                    ).start()
                self._changed.ring()
            listener.handed_over.wait(_PATIENCE_SECONDS)
            listener.handed_over.set()
        return listener

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._changed is not None:
                self._changed.ring()

    def _serve(self, changed: _Pipe) -> None:
        with closing(changed):
            while not self._closed:
                try:
                    with closing(self._pool.connect(self._pool.timeout)) as connection:
                        (self._relay if connection.can_listen else self._poll)(connection, changed)
                except (Dropped, JournalError):
                    for listener in self._listeners.copy():
                        listener.handed_over.set()
                    _wait_for(changed.arm(), _RECONNECT_SECONDS)

    def _relay(self, connection: Connection, changed: _Pipe) -> None:
        served: set[ChannelListener] = set()
        heard: set[int] = set()
        while True:
            descriptors = [*changed.arm(), connection.socket]
            if self._closed:
                return
            if (listeners := self._listeners.copy()) != served:
                wanted = {channel for listener in listeners for channel in listener.channels}
                if wanted != heard:
                    connection.exchange(_changes(heard, wanted))
                _welcome(listeners - served)
                served, heard = listeners, wanted
            rung = {
                int(name.removeprefix(_CHANNEL))
                for name, sender in connection.notifications()
                if sender != self._sender
            }
            for listener in served:
                if not rung.isdisjoint(listener.channels):
                    listener.ring()
            _wait_for(descriptors, None)

    def _poll(self, connection: Connection, changed: _Pipe) -> None:
        query = Statement(f"SELECT xmin, position FROM {self._pool.address.table('journal_head')}")
        served: set[ChannelListener] = set()
        seen = None
        while True:
            descriptors = changed.arm()
            if self._closed:
                return
            listeners = self._listeners.copy()
            if listeners and (head := connection.exchange([query])) != seen:
                seen = head
                for listener in served:
                    listener.ring()
            _welcome(listeners - served)
            served = listeners
            _wait_for(descriptors, _POLL_SECONDS if listeners else None)


def _welcome(listeners: set[ChannelListener]) -> None:
    """Let new listeners go on. One that has gone on already may have missed a ring."""
    for listener in listeners:
        if listener.handed_over.is_set():
            listener.ring()
        listener.handed_over.set()


def _changes(heard: set[int], wanted: set[int]) -> Iterator[Statement]:
    for channel in wanted - heard:
        yield Statement(f"LISTEN {_CHANNEL}{channel}", recurs=False)
        yield bind("SELECT pg_advisory_lock_shared(?)", [channel])
    for channel in heard - wanted:
        yield Statement(f"UNLISTEN {_CHANNEL}{channel}", recurs=False)
        yield bind("SELECT pg_advisory_unlock_shared(?)", [channel])


def _wait_for(descriptors: list[int], seconds: float | None) -> None:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    poll.poll(None if seconds is None else seconds * 1000)
