"""The commands that an agent host runs: `claude-hook`, `codex-hook`, `receive` and `mcp-server`."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import click

from square.cli.call import Call, command, error_json
from square.delivery.session import Session
from square.errors import SquareError, invalid
from square.hosts import hooks


@command("claude-hook")
def claude_hook_command(call: Call) -> None:
    """For Claude Code to run: answer one hook event."""
    _hook(call, "claude-code")


@command("codex-hook")
def codex_hook_command(call: Call) -> None:
    """For Codex to run: answer one hook event."""
    _hook(call, "codex")


def _hook(call: Call, channel: str) -> None:
    # A host takes a hook's error as text for the model or as an order not to stop, so none is reported.
    # The mail stays unseen, and `harness doctor` says what is wrong.
    with suppress(Exception):
        hooks.run(channel, sys.stdin.buffer, call.print_json, call.clock())


@command("receive")
@click.option("--session", required=True, metavar="ID", help="The host's id for the session.")
@click.option("--channel", default="other", metavar="HOST", help="The host, such as pi or opencode.")
@click.option(
    "--cwd", default=".", metavar="PATH", help="The session's folder, which may have a public square."
)
def receive_command(call: Call, session: str, channel: str, cwd: str) -> None:
    """For a plugin to run: offer a session its mail."""
    from square.hosts.plugin_receiver import serve  # A hook should not pay for it.

    if not session.strip():
        raise invalid("--session is blank: give the host's id for the session")
    # Unbuffered, or a thread that is still reading would hold a lock that Python needs in order to exit.
    lines = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    who = Session.of(session.strip(), channel, os.environ)
    with suppress(BrokenPipeError):
        serve(call.ledger(), who, Path(cwd), call.given_name, lines, call.print_json)


@command("mcp-server")
def mcp_server_command(call: Call) -> None:
    """For an MCP client to run: serve the square's tools."""
    try:
        from square.hosts.mcp import serve
    except ImportError as error:
        from journal.common.extras import needs_extra

        raise SquareError("unavailable", needs_extra("the MCP server", "mcp")) from error
    serve(call.application(), error_json)
