"""Real PostgreSQL servers and poolers of our own, on loopback, from the programs that the machine has."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tools.harness.processes import eventually

PASSWORD = "hunter2-secret"
"""That of the role `guarded`, which then acts as `tests`. That role has none, and is no superuser."""

_ACCESS = """
host journals tests 127.0.0.1/32 trust
host journals guarded 127.0.0.1/32 scram-sha-256
host all admin,reporter 127.0.0.1/32 trust
host replication admin 127.0.0.1/32 trust
"""
_FIRST_STATEMENTS = f"""
CREATE ROLE tests LOGIN
CREATE ROLE guarded LOGIN PASSWORD '{PASSWORD}' IN ROLE tests
ALTER ROLE guarded SET role tests
CREATE ROLE admin LOGIN SUPERUSER
CREATE ROLE reporter LOGIN
CREATE DATABASE journals OWNER tests
"""


def programs():
    """Return the folder that holds `initdb` and `pg_ctl`, if there is one. Debian keeps it off the PATH."""
    on_path = shutil.which("initdb")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    return Path(on_path).resolve().parent if on_path else debian[-1].parent if debian else None


def pgbouncer():
    """Return the pooler's program, if there is one."""
    return shutil.which("pgbouncer", path=f"{os.environ.get('PATH', '')}:/usr/sbin")


def _private_folder():
    """Return a new folder, and the options that start a program as its owner. Neither will run as root."""
    folder = Path(tempfile.mkdtemp(prefix="flowsquare-postgres-"))
    if os.geteuid() != 0:
        return folder, {}
    user = pwd.getpwnam("nobody")
    os.chown(folder, user.pw_uid, user.pw_gid)
    return folder, {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    """A running server, whose files go when it is closed. Only a power cut needs it to be `durable`.

    With `standby_of`, it streams from that server until it is promoted.
    """

    def __init__(self, *, durable=False, standby_of=None):
        self._folder, self._as_user = _private_folder()
        self._data = self._folder / "data"
        self.port = _free_port()
        self.url = f"postgresql://tests@127.0.0.1:{self.port}/journals"
        self.admin_url = self.url.replace("tests@", "admin@")
        try:
            if standby_of is None:
                self._run("initdb", "--no-sync", "--encoding=UTF8", "--locale=C", "--auth=reject")
                self._run("postgres", "--single", "-F", "postgres", input=_FIRST_STATEMENTS)
            else:
                source = f"--dbname={standby_of.admin_url}"
                self._run("pg_basebackup", source, "-D", self._data, "-R", "--no-sync", "--checkpoint=fast")
            (self._data / "pg_hba.conf").write_text(_ACCESS)
            with (self._data / "postgresql.conf").open("a") as settings:
                settings.write(
                    f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n"
                    f"max_connections = 300\nfsync = {durable}\nwal_level = logical\n"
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

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def log(self):
        return (self._folder / "log").read_text()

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


class Pooler:
    """PgBouncer in transaction mode. It takes its `size` connections in turn, so no client keeps one."""

    def __init__(self, server, *, size=3):
        self._folder, as_user = _private_folder()
        self.port = _free_port()
        self.url = f"postgresql://tests@127.0.0.1:{self.port}/journals"
        (self._folder / "users").write_text(f'"tests" ""\n"guarded" "{PASSWORD}"\n')
        (self._folder / "access").write_text(_ACCESS)
        (self._folder / "settings").write_text(
            f"[databases]\njournals = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = hba\nauth_hba_file = access\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {size}\n"
            "server_round_robin = 1\nserver_login_retry = 0.1\nmax_client_conn = 500\n"
        )
        self._process = subprocess.Popen([pgbouncer(), "--quiet", "settings"], cwd=self._folder, **as_user)
        try:
            eventually(self._is_listening)
        except BaseException:
            self.close()
            raise

    def close(self):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)

    def _is_listening(self):
        assert self._process.poll() is None, "pgbouncer has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def own_schema(url):
    """Give a new journal's URL. At the end its schema is dropped, with any whose name starts the same."""
    name = f"test_{os.urandom(6).hex()}"
    try:
        yield f"{url}{'&' if '?' in url else '?'}schema={name}"
    finally:
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
            ours = connection.execute(
                "SELECT nspname FROM pg_namespace WHERE starts_with(nspname, %s)", [name]
            )
            for (schema,) in ours.fetchall():
                connection.execute(f"""SET LOCAL lock_timeout = '20s'; DROP SCHEMA "{schema}" CASCADE""")
