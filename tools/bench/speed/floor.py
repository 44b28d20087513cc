"""The floor: bare APSW, committing one 100-byte row at a time."""

import apsw

from tools.bench.speed.subject import main, rate

COMMITS = 3000


def commits(location):
    connection = apsw.Connection(location)
    connection.execute(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"
    ).fetchall()
    connection.execute("CREATE TABLE rows (id INTEGER PRIMARY KEY, data BLOB)")

    def work():
        for _ in range(COMMITS):
            connection.execute("INSERT INTO rows (data) VALUES (?)", (bytes(100),))
        return connection.execute("SELECT count(*) FROM rows").get

    return rate(COMMITS, work, COMMITS)


if __name__ == "__main__":
    main(globals())
