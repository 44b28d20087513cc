"""The floor: bare APSW, committing one 100-byte row at a time."""

import os
import time

import apsw

from tools.bench.speed import subject

COMMITS = 3000


def opened(location):
    connection = apsw.Connection(location)
    connection.execute(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"
    ).fetchall()
    connection.execute("CREATE TABLE IF NOT EXISTS rows (id INTEGER PRIMARY KEY, data BLOB)")
    return connection


def commit(connection, data):
    connection.execute("INSERT INTO rows (data) VALUES (?)", (data,))


def commits(location):
    connection = opened(location)

    def work():
        for _ in range(COMMITS):
            connection.execute("INSERT INTO rows (data) VALUES (?)", (bytes(100),))
        return connection.execute("SELECT count(*) FROM rows").get

    return subject.rate(COMMITS, work, COMMITS)


def signal(location):
    """The least that a signal can cost: its own commit, a wake, a read, and the commit of having taken it."""
    connection = opened(location)
    os.mkfifo(f"{location}.bell")
    bell = os.open(f"{location}.bell", os.O_RDWR)

    def run_once(id, started):
        started()
        os.read(bell, 1)
        sent = connection.execute("SELECT data FROM rows ORDER BY id DESC LIMIT 1").get
        commit(connection, bytes(100))
        return time.monotonic() - sent

    return subject.signal_delay(__spec__.name, location, run_once)


def send_signals(location):
    connection, bell = opened(location), os.open(f"{location}.bell", os.O_WRONLY)
    for _ in subject.each_waiting_run():
        commit(connection, time.monotonic())
        os.write(bell, b"!")


if __name__ == "__main__":
    subject.main(globals())
