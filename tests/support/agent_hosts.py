"""Stand-ins for agent hosts: their programs, their sessions, and how they read a hook's answer."""

import json
import os
from pathlib import Path

import pytest

VARIABLES = {"claude": "CLAUDE_CODE_SESSION_ID", "codex": "CODEX_THREAD_ID", "pi": "PI_SESSION_ID"}
VARIABLES |= {"opencode": "OPENCODE_SESSION_ID", "paseo": "PASEO_AGENT_ID"}

CODEX = '[ "$# $1 $2 $4" = "5 queue --thread --message" ] || { echo "unexpected argument" >&2; exit 2; }'


class Program:
    """A shell script in place of a host's command. It notes its arguments whenever it succeeds."""

    def __init__(self, name):
        self.path = Path(os.environ["PATH"], name)
        self._log = self.path.parent.with_name(f"{name}.log")
        self._log.touch()

    def does(self, script):
        self.path.write_text(f"#!/bin/sh\n{script}\nprintf '%s\\0' \"$@\" END >> '{self._log}'\n")
        self.path.chmod(0o700)
        return self

    @property
    def calls(self):
        return [call.split("\0") for call in self._log.read_text().split("\0END\0")[:-1]]


class Agent:
    """One session of a host, which runs commands in its shell and hooks at its boundaries."""

    def __init__(self, cli, host, id):
        self._cli = cli
        self.host = host
        self.id = id

    def run(self, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(VARIABLES[self.host], self.id)
            return self._cli(*arguments)

    def event(self, name="PostToolUse", **fields):
        return json.dumps({"session_id": self.id, "hook_event_name": name, "cwd": str(Path.cwd()), **fields})

    def hook(self, name="PostToolUse", **fields):
        """Return the text that the model is given, if any."""
        ran = self._cli(f"{self.host}-hook", stdin=self.event(name, **fields).encode())
        assert (ran.code, ran.err) == (0, "")
        return text_of(name, json.loads(ran.out), self.host) if ran.out else None

    def tool(self, command, name="Bash", output="", **fields):
        """Report that a tool has returned, as the host does."""
        call = {"tool_name": name, "tool_input": {"command": command}, "tool_response": output}
        if self.host == "claude":
            return self.hook("PostToolBatch", tool_calls=[call], **fields)
        return self.hook("PostToolUse", **call, **fields)


def text_of(event, answer, host="codex"):
    """Take a hook's answer as the hosts do. Codex refuses any field that it does not know."""
    if list(answer) == ["systemMessage"]:
        return f"To the user: {answer['systemMessage']}"
    if event == "Stop" and host == "codex":
        assert answer == {"decision": "block", "reason": answer["reason"]}
        return answer["reason"]
    text = answer["hookSpecificOutput"]["additionalContext"]
    assert answer == {"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}
    return text


def unseen(square, name):
    return next(one.pending_mention_count for one in square.participants() if one.name == name)
