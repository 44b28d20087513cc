"""A loopback proxy that reads enough of PostgreSQL's protocol to count batches and to cut at a statement."""

import re
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass


@dataclass
class _Fault:
    pattern: str
    how: str
    skip: int
    meanwhile: Callable[[], object]


class Proxy:
    """`url` leads through it. While `reachable` is false, it hangs up on whoever connects."""

    def __init__(self, url, server_port):
        self.batches = []
        """The SQL of the statements that were sent together, for each time that some were."""
        self.parsed = []
        self.faults_met = 0
        self.reachable = True
        self._server_port = server_port
        self._fault = None
        self._unwelcome = 0
        self._sockets = []
        self._threads = []
        self._door = socket.create_server(("127.0.0.1", 0))
        self._address = self._door.getsockname()
        self._closing = False
        self.url = url.replace(f":{server_port}/", f":{self._address[1]}/")
        self.url += "&sslmode=disable&gssencmode=disable"
        self._doorman = threading.Thread(target=self._accept)
        self._doorman.start()

    def cut(self, how, pattern, *, skip=0, meanwhile=lambda: None):
        """Break the connection that next runs a statement with this pattern, once `skip` have passed.

        `before`: the server never gets the statement. `after`: it runs it, and the answer is lost.
        `unnoticed`: like `before`, but the server believes that the client is still there.
        `silently`: nothing more reaches the server, and nobody is told.
        `meanwhile` is called before the client finds out.
        """
        self._fault = _Fault(pattern, how, skip, meanwhile)

    def turn_away(self, count):
        """Hang up on the next few who connect."""
        self._unwelcome = count

    def fail_over(self, server_port):
        """Lead to another server from now on."""
        self._server_port = server_port
        self._hang_up_on_all()

    def vanish(self):
        self.reachable = False
        self._hang_up_on_all()

    def _hang_up_on_all(self):
        for end in self._sockets.copy():
            _hang_up(end)

    def close(self):
        self._closing = True
        socket.create_connection(self._address).close()
        self._doorman.join()
        self.vanish()
        for thread in self._threads:
            thread.join()
        for end in (self._door, *self._sockets):
            end.close()

    def _accept(self):
        while not self._closing:
            client, _ = self._door.accept()
            self._unwelcome -= 1
            if self._closing or not self.reachable or self._unwelcome >= 0:
                client.close()
                continue
            server = socket.create_connection(("127.0.0.1", self._server_port))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(end)
            self._threads.append(threading.Thread(target=self._serve, args=[client, server]))
            self._threads[-1].start()

    def _serve(self, client, server):
        try:
            fault = self._relay(client, server)
            self.faults_met += 1
            while fault.how == "silently":
                client.sendall(_some(server))
            if fault.how != "unnoticed":
                _hang_up(server)
            fault.meanwhile()
        except (OSError, EOFError):
            _hang_up(server)
        finally:
            _hang_up(client)

    def _relay(self, client, server):
        """Pass bytes both ways, until the fault is met and returned."""
        length = _exactly(client, 4)  # The first message has no type.
        server.sendall(length + _exactly(client, int.from_bytes(length) - 4))
        prepared, batch, unsent = {}, [], b""
        while True:
            if server in select.select([client, server], [], [])[0]:
                client.sendall(_some(server))
                continue
            header = _exactly(client, 5)
            kind, body = header[:1], _exactly(client, int.from_bytes(header[1:]) - 4)
            if kind == b"P":  # Parse
                name, sql = body.split(b"\0")[:2]
                prepared[name] = sql.decode()
                self.parsed.append(prepared[name])
            elif kind == b"B":  # Bind
                batch.append(prepared.get(body.split(b"\0")[1], ""))
                if fault := self._fault_at(batch[-1]):
                    server.sendall(unsent)
                    if fault.how == "after":
                        _run_unheard(header + body, server)
                    return fault
            elif kind == b"S":  # Sync
                self.batches.append(batch)
                batch = []
            unsent += header + body
            if kind not in b"PBDE":
                server.sendall(unsent)
                unsent = b""

    def _fault_at(self, sql):
        fault = self._fault
        if fault is None or not re.search(fault.pattern, sql):
            return None
        fault.skip -= 1
        if fault.skip >= 0:
            return None
        self._fault = None
        return fault


def _run_unheard(bind, server):
    """Have the server run a bound statement and quit, and wait until it has done both."""
    execute, sync, terminate = b"E\0\0\0\x09\0\0\0\0\0", b"S\0\0\0\x04", b"X\0\0\0\x04"
    server.sendall(bind + execute + sync + terminate)
    while server.recv(1 << 16):
        pass


def _some(end, most=1 << 16):
    if data := end.recv(most):
        return data
    raise EOFError


def _exactly(end, count):
    data = b""
    while len(data) < count:
        data += _some(end, count - len(data))
    return data


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
