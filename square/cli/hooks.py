"""The commands that an agent host runs: `claude-hook`, `codex-hook`, `receive`, `attend` and `mcp-server`."""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path

import click

from square.cli.call import Call, command, error_json
from square.delivery import lifecycle
from square.delivery.ledger import Ledger, session_topic
from square.delivery.session import Session
from square.delivery.state import read_state
from square.errors import SquareError, invalid
from square.hosts import hook_events, hooks

_WAKE = 2
"""The exit code with which a hook in the background wakes Claude Code."""
_TERMINAL_MS = 2000

_watch = click.option(
    "--watch", is_flag=True, help="Stay, and wake the session when it is idle and has mail."
)
_session = click.option("--session", required=True, metavar="ID", help="The host's id for the session.")
_channel = click.option(
    "--channel", default="other", metavar="HOST", help="The host, such as pi or opencode."
)
_cwd = click.option(
    "--cwd", default=".", metavar="PATH", help="The session's folder, which may have a public square."
)
_after = click.option("--after", metavar="ID", help="The session that was cleared to make this one.")


@command("claude-hook")
@_watch
def claude_hook_command(call: Call, watch: bool) -> int | None:
    """For Claude Code to run: answer one hook event."""
    return _hook(call, "claude-code", watch)


@command("codex-hook")
@_watch
def codex_hook_command(call: Call, watch: bool) -> int | None:
    """For Codex to run: answer one hook event."""
    return _hook(call, "codex", watch)


def _hook(call: Call, channel: str, watch: bool) -> int | None:
    # A host takes a hook's error as text for the model or as an order not to stop, so none is reported.
    # The mail stays unseen, and `harness doctor` says what is wrong.
    with suppress(Exception):
        if not watch:
            hooks.run(channel, sys.stdin.buffer, call.print_json, call.clock())
        elif hooks.is_in_use(event := hook_events.read_event(sys.stdin.buffer)) and not event.agent_id:
            from square.hosts import watcher  # The other hooks should not pay for it.

            if text := watcher.watch(call.ledger(), Session.of(event.session_id, channel, os.environ)):
                call.print([text], to_stderr=True)
                return _WAKE
    return None


@command("receive")
@_session
@_channel
@_cwd
@_after
@click.option("--attended", is_flag=True, help="Leave the start to `attend`, if a terminal runs that.")
@click.option("--shared", is_flag=True, help="The host is a server, whose variables are not the session's.")
@click.option("--one-job", is_flag=True, help="The host does one job, so the end of input ends the session.")
def receive_command(
    call: Call,
    session: str,
    channel: str,
    cwd: str,
    after: str | None,
    attended: bool,
    shared: bool,
    one_job: bool,
) -> None:
    """For a plugin to run: offer a session its mail."""
    from square.hosts.plugin_receiver import serve  # A hook should not pay for it.

    # Unbuffered, or a thread that is still reading would hold a lock that Python needs in order to exit.
    lines = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    ledger, who = call.ledger(), _session_of(session, channel)
    if not (attended and _is_attended(ledger, who)):
        lifecycle.start(ledger, who, Path(cwd), call.given_name, is_name_inherited=shared, predecessor=after)
    with suppress(BrokenPipeError):
        serve(ledger, who, lines, call.print_json, is_one_job=one_job)


@command("attend")
@_session
@_channel
@_cwd
@_after
def attend_command(call: Call, session: str, channel: str, cwd: str, after: str | None) -> None:
    """For a terminal to run: keep a server's session open."""
    ledger, who = call.ledger(), _session_of(session, channel)
    lifecycle.start(ledger, who, Path(cwd), call.given_name, terminal=str(os.getppid()), predecessor=after)
    lifecycle.end(ledger, who, is_cleared=sys.stdin.readline().strip() == "cleared")


def _session_of(id: str, channel: str) -> Session:
    if not id.strip():
        raise invalid("--session is blank: give the host's id for the session")
    return Session.of(id.strip(), channel, os.environ)


def _is_attended(ledger: Ledger, session: Session) -> bool:
    """Return whether a terminal has started this session, and give one a moment to."""
    deadline = ledger.journal.clock.now() + _TERMINAL_MS
    with closing(ledger.journal.watch(session_topic(session.id))) as watch:
        while not ((state := read_state(ledger, session.id)) and state.terminal and state.phase != "dead"):
            if ledger.journal.clock.now() >= deadline:
                return False
            watch.sleep(until=deadline)
    return True


@command("mcp-server")
def mcp_server_command(call: Call) -> None:
    """For an MCP client to run: serve the square's tools."""
    try:
        from square.hosts.mcp import serve
    except ImportError as error:
        from journal.common.extras import needs_extra

        raise SquareError("unavailable", needs_extra("the MCP server", "mcp")) from error
    serve(call.application(), call.ledger, error_json)
