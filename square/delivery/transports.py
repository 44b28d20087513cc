"""The hosts' own commands by which a sender wakes an agent. Each is run without a shell."""

import itertools
import json
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

from journal.common.terminal import one_line
from projections.square.model import RouteKind
from square.environment import codex_home

_SECRET = re.compile(
    r"(?i)((?:password|token|secret|api[_-]?key)\"?\s*[=:]\s*|bearer\s+|://[^/\s:@]*:)[^\s&@]+"
)
_MESSAGE_WIDTH = 160


class SendResult(Struct, frozen=True):
    """How a send went. `unknown` may have arrived, and `gone` means that the address is no more."""

    outcome: Literal["accepted", "failed", "unknown", "gone"]
    message: str = ""


class Transport(Protocol):
    """Wakes the sessions of one kind of route. Threads may share one."""

    def send(self, address: Mapping[str, str], text: str, timeout: float) -> SendResult:
        """Hand the host a message for the session at an address, within so many seconds."""


class Codex:
    """Queues a message, which starts a turn in an idle thread and follows the turn of a busy one."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._program = Program("codex", environment)

    def send(self, address: Mapping[str, str], text: str, timeout: float) -> SendResult:
        if not _is_id(thread := address.get("threadId", "")):
            return SendResult("gone", "the route names no thread")
        return self._program.run("queue", "--thread", thread, "--message", text, timeout=timeout)[0]


class InterruptedCodex:
    """Asks Codex's shared server for a turn, since an interrupt stops its queue until the next prompt."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._socket = codex_home(environment) / "app-server-control" / "app-server-control.sock"

    def send(self, address: Mapping[str, str], text: str, timeout: float) -> SendResult:
        from websockets import WebSocketException  # Seldom needed, and slow to import.
        from websockets.sync.client import unix_connect

        thread, ids = address.get("threadId", ""), itertools.count()
        failure = SendResult(
            "failed", "after an interrupt only Codex's shared server can wake it: it waits for a prompt"
        )

        def call(method: str, **parameters: object) -> Any:
            id = next(ids)
            server.send(json.dumps({"id": id, "method": method, "params": parameters}))
            while (answer := json.loads(server.recv(timeout))).get("id") != id or "method" in answer:
                pass
            return answer["result"]

        with (
            suppress(OSError, WebSocketException, ValueError, LookupError),
            unix_connect(str(self._socket.resolve()), open_timeout=timeout, compression=None) as server,
        ):
            call("initialize", clientInfo={"name": "square", "version": "1"})
            if call("thread/read", threadId=thread)["thread"]["status"]["type"] == "idle":
                failure = SendResult("unknown", "Codex's server did not say that it had started a turn")
                call("turn/start", threadId=thread, input=[{"type": "text", "text": text}])
                return SendResult("accepted")
        return failure


class Paseo:
    """Sends a follow-up. A plain one interrupts a turn, so only an idle agent gets that.

    A Paseo that cannot queue for a busy agent refuses the option, and the wake is tried again later.
    """

    class _Agent(Struct):
        id: str
        status: str

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._program = Program("paseo", environment)
        self._listing_lock = threading.Lock()
        self._listing: dict[str, str] | SendResult | None = None

    def send(self, address: Mapping[str, str], text: str, timeout: float) -> SendResult:
        with self._listing_lock:
            if self._listing is None:
                self._listing = self._list(timeout)
        if isinstance(self._listing, SendResult):
            return self._listing
        agent = address.get("agentId", "")
        if not _is_id(agent) or agent not in self._listing:
            return SendResult("gone", "Paseo no longer lists this agent")
        status = self._listing[agent]
        if status not in ("idle", "running"):
            return SendResult("failed", f"Paseo says that the agent is {one_line(status, 40)}")
        options = ("--behavior", "queue") if status == "running" else ()
        return self._program.run("send", agent, "--no-wait", *options, text, timeout=timeout)[0]

    def _list(self, timeout: float) -> dict[str, str] | SendResult:
        # Without --all, background agents are left out and would be taken for gone.
        ran, output = self._program.run("ls", "--all", "--global", "--json", timeout=timeout)
        if ran.outcome != "accepted":
            return SendResult("failed", ran.message)
        try:
            return {agent.id: agent.status for agent in msgspec.json.decode(output, type=list[Paseo._Agent])}
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return SendResult("failed", f"`paseo ls --json` gave no list of agents: {error}")


class Program:
    """A host's command, which `SQUARE_<NAME>_BIN` may name."""

    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._variable = f"SQUARE_{name.upper()}_BIN"
        self._name = environment.get(self._variable, "").strip() or name

    def missing(self) -> str | None:
        """Return a message that says what to do if the program is not found, and None if it is."""
        if shutil.which(self._name, path=self._environment.get("PATH", os.defpath)):
            return None
        return f"{self._name} was not found: put it on the PATH, or set {self._variable}"

    def run(self, *arguments: str, timeout: float) -> tuple[SendResult, bytes]:
        """Run it to its end, and return how that went and what it printed."""
        if problem := self.missing():
            return SendResult("failed", problem), b""
        try:
            ran = subprocess.run(
                [self._name, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
                env=self._environment,
            )
        except subprocess.TimeoutExpired:
            return SendResult("unknown", f"{self._name} did not answer within {timeout:.1f} s"), b""
        except OSError as error:
            return SendResult("failed", f"{self._name} cannot be run: {error.strerror}"), b""
        if ran.returncode == 0:
            return SendResult("accepted"), ran.stdout
        complaint = redacted(ran.stderr.decode(errors="replace"), self._environment)
        # One that was killed may have sent the message first.
        return SendResult(
            "failed" if ran.returncode > 0 else "unknown", f"exit {ran.returncode}: {complaint}"
        ), b""


def transports(environment: Mapping[str, str]) -> dict[RouteKind, Transport]:
    """Return the transports for one round of wakes."""
    found: dict[RouteKind, Transport] = {"codex-queue": Codex(environment)}
    if environment.get("SQUARE_DISABLE_PASEO_WAKE", "").strip() != "1":
        found["paseo"] = Paseo(environment)
    return found


def redacted(text: str, environment: Mapping[str, str]) -> str:
    """Return a host's error output as one short line without secrets, so that it can be stored."""
    for name, value in environment.items():
        if len(value) >= 6 and re.search("PASSWORD|TOKEN|SECRET|KEY", name):
            text = text.replace(value, "[redacted]")
    return one_line(_SECRET.sub(r"\1[redacted]", " ".join(text[:4096].split())), _MESSAGE_WIDTH)


def _is_id(text: str) -> bool:
    """Return whether an address, which anyone who can write to the square may set, is safe as an argument."""
    return re.fullmatch(r"\w[\w.:-]{0,199}", text) is not None
