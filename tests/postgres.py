"""A real PostgreSQL server of our own, on loopback, from the programs that the machine has."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

PASSWORD = "hunter2-secret"
"""That of the role `guarded`, which then acts as `tests`. That role has none, and is no superuser."""

_ACCESS = """
host journals tests 127.0.0.1/32 trust
host journals guarded 127.0.0.1/32 scram-sha-256
"""
_FIRST_STATEMENTS = f"""
CREATE ROLE tests LOGIN
CREATE ROLE guarded LOGIN PASSWORD '{PASSWORD}' IN ROLE tests
ALTER ROLE guarded SET role tests
CREATE DATABASE journals OWNER tests
"""


def programs():
    """Return the folder that holds `initdb` and `pg_ctl`, if there is one. Debian keeps it off the PATH."""
    on_path = shutil.which("initdb")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    return Path(on_path).resolve().parent if on_path else debian[-1].parent if debian else None


class Server:
    """A running server, whose files go when it is closed. Only a power cut needs it to be `durable`."""

    def __init__(self, *, durable=False):
        self._folder = Path(tempfile.mkdtemp(prefix="flowsquare-postgres-"))
        self._data = self._folder / "data"
        self._as_user = {}
        if os.geteuid() == 0:  # It refuses to run as root.
            user = pwd.getpwnam("nobody")
            os.chown(self._folder, user.pw_uid, user.pw_gid)
            self._as_user = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"postgresql://tests@127.0.0.1:{self.port}/journals"
        try:
            self._run("initdb", "--no-sync", "--encoding=UTF8", "--locale=C", "--auth=reject")
            self._run("postgres", "--single", "-F", "postgres", input=_FIRST_STATEMENTS)
            (self._data / "pg_hba.conf").write_text(_ACCESS)
            with (self._data / "postgresql.conf").open("a") as settings:
                settings.write(
                    f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n"
                    f"max_connections = 300\nfsync = {durable}\n"
                )
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log")

    def stop(self, mode="fast"):
        """Mode `"immediate"` is a crash: the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def close(self):
        if (self._data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments, input=""):
        done = subprocess.run(
            [programs() / program, *arguments],
            env={"PGDATA": str(self._data), "PATH": os.defpath, "LC_ALL": "C"},
            cwd=self._folder,
            input=input,
            capture_output=True,
            text=True,
            **self._as_user,
        )
        assert done.returncode == 0, f"{program} failed: {done.stdout}{done.stderr}"


@contextmanager
def own_schema(url):
    """Give a new journal's URL. At the end its schema is dropped, with any whose name starts the same."""
    name = f"test_{os.urandom(6).hex()}"
    try:
        yield f"{url}{'&' if '?' in url else '?'}schema={name}"
    finally:
        with psycopg.connect(url, autocommit=True, options="-c lock_timeout=20s") as connection:
            ours = connection.execute(
                "SELECT nspname FROM pg_namespace WHERE starts_with(nspname, %s)", [name]
            )
            for (schema,) in ours.fetchall():
                connection.execute(f'DROP SCHEMA "{schema}" CASCADE')
