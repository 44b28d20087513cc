"""Wakes the watches of other processes, with LISTEN and NOTIFY where that is possible.

One thread listens for all of a journal's watches on one connection, and wakes each through a pipe.
After that connection has been down, it wakes them all, since they may have missed a notification.

A NOTIFY wakes the server process of every listener in the database, whatever its channels. To avoid that
cost, whoever listens to a channel holds a shared advisory lock with the channel's number, and a writer
who finds that lock free sends nothing.

Through a pooler or on a standby nobody can listen. There the thread polls the journal's head row, which
every commit with topics updates, and wakes all watches when the row has changed.
"""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import closing

from journal.common.self_pipe import SelfPipe, wait_until_readable
from journal.errors import JournalError
from journal.stores.postgres.connection import Connection, Dropped
from journal.stores.postgres.dialect import Statement, bind
from journal.stores.postgres.pool import Pool

_START_TIMEOUT_SECONDS = 2.0
_RECONNECT_SECONDS = 0.25
_POLL_SECONDS = 0.1

_CHANNEL = "journal_"
_NOTIFY = f"SELECT pg_notify('{_CHANNEL}' || ?, ?) WHERE NOT pg_try_advisory_xact_lock(?)"


class ChannelListener(SelfPipe):
    """The listener of one watch. `started` is set once `listen` need wait for it no longer."""

    def __init__(self, channels: set[int], on_close: "Callable[[ChannelListener], None]") -> None:
        super().__init__()
        self.channels = channels
        self.started = threading.Event()
        self._on_close = on_close

    def close(self) -> None:
        self._on_close(self)
        super().close()


class Notifier:
    """Builds a journal's notifications, and runs the thread that receives those of other processes."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._sender = os.urandom(8).hex()
        self._listeners: set[ChannelListener] = set()
        self._lock = threading.Lock()
        self._changed: SelfPipe | None = None
        self._closed = False

    def statements_for(self, topics: Collection[str]) -> list[Statement]:
        """Return the statements that notify these topics. They name the sender, who ignores its own."""
        channels = map(self._pool.address.channel, topics)
        return [bind(_NOTIFY, (channel, self._sender, channel)) for channel in channels]

    def listen(self, topics: Collection[str]) -> ChannelListener:
        listener = ChannelListener({*map(self._pool.address.channel, topics)}, self._listeners.discard)
        if topics:
            with self._lock:
                self._listeners.add(listener)
                if self._changed is None:
                    self._changed = SelfPipe()
                    threading.Thread(
                        target=self._run, args=[self._changed], name="journal-listen", daemon=True
                    ).start()
                self._changed.ring()
            listener.started.wait(_START_TIMEOUT_SECONDS)
            listener.started.set()
        return listener

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._changed is not None:
                self._changed.ring()

    def _run(self, changed: SelfPipe) -> None:
        with closing(changed):
            while not self._closed:
                try:
                    with closing(self._pool.connect(self._pool.timeout)) as connection:
                        (self._listen if connection.can_listen else self._poll)(connection, changed)
                except (Dropped, JournalError):
                    for listener in self._listeners.copy():
                        listener.started.set()
                    wait_until_readable(changed.arm(), _RECONNECT_SECONDS)

    def _listen(self, connection: Connection, changed: SelfPipe) -> None:
        known: set[ChannelListener] = set()
        subscribed: set[int] = set()
        while True:
            descriptors = [*changed.arm(), connection.socket]
            if self._closed:
                return
            if (listeners := self._listeners.copy()) != known:
                wanted = {channel for listener in listeners for channel in listener.channels}
                if wanted != subscribed:
                    connection.execute(_subscription_changes(subscribed, wanted))
                _start_listeners(listeners - known)
                known, subscribed = listeners, wanted
            notified = {
                int(name.removeprefix(_CHANNEL))
                for name, sender in connection.notifications()
                if sender != self._sender
            }
            for listener in known:
                if not notified.isdisjoint(listener.channels):
                    listener.ring()
            wait_until_readable(descriptors, None)

    def _poll(self, connection: Connection, changed: SelfPipe) -> None:
        query = Statement(f"SELECT xmin, position FROM {self._pool.address.table('journal_head')}")
        known: set[ChannelListener] = set()
        seen = None
        while True:
            descriptors = changed.arm()
            if self._closed:
                return
            listeners = self._listeners.copy()
            if listeners and (head := connection.execute([query])) != seen:
                seen = head
                for listener in known:
                    listener.ring()
            _start_listeners(listeners - known)
            known = listeners
            wait_until_readable(descriptors, _POLL_SECONDS if listeners else None)


def _start_listeners(listeners: set[ChannelListener]) -> None:
    """Let `listen` return for new listeners, and wake those that started before we were listening."""
    for listener in listeners:
        if listener.started.is_set():
            listener.ring()
        listener.started.set()


def _subscription_changes(subscribed: set[int], wanted: set[int]) -> Iterator[Statement]:
    for channel in wanted - subscribed:
        yield Statement(f"LISTEN {_CHANNEL}{channel}", recurs=False)
        yield bind("SELECT pg_advisory_lock_shared(?)", [channel])
    for channel in subscribed - wanted:
        yield Statement(f"UNLISTEN {_CHANNEL}{channel}", recurs=False)
        yield bind("SELECT pg_advisory_unlock_shared(?)", [channel])
