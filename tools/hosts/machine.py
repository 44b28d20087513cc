"""A made-up user's machine: a home, a project with a square, a scripted model, and terminals.

It must be made inside the namespace that `python -m tools.hosts` sets up, where only loopback is up.
"""

import itertools
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

from tools.hosts.model import Model

PATIENCE = 90
_TYPING_SECONDS = 0.7
"""A host takes an Enter that comes sooner for part of a paste."""


def until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never happened that {what}"
        time.sleep(0.1)
    return result


class Machine:
    def __init__(self, recipe, packages, home):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "a host could reach the network"
        self.recipe = recipe
        self.home = home
        self.project = home / "project"
        self.model = Model()
        self._terminals = itertools.count()
        (self.project / "src").mkdir(parents=True)
        (home / "bin").mkdir()
        (home / "bin/square").symlink_to(Path(sys.executable).with_name("square"))
        (home / "bin" / recipe.host).symlink_to(next((packages / "node_modules").glob(recipe.program)))
        path = f"{home}/bin:{os.environ['PATH']}"
        # A login shell, which some hosts run commands in, would set the PATH anew.
        (home / ".profile").write_text(f"export PATH={shlex.quote(path)}\n")
        self.variables = {"HOME": str(home), "PATH": path, "LANG": "C.UTF-8", "TERM": "xterm-256color"}
        self.variables |= {"SHELL": "/bin/bash", **recipe.configure(home, self.project, self.model.url)}
        self.run("git", "init", "--quiet")
        self.terminal("sleep infinity")  # Or tmux would be shutting down as the next terminal opens.

    def run(self, *argv, input=""):
        """Run a command as the person would, in the project."""
        argv = list(map(str, argv))
        return subprocess.run(
            argv,
            cwd=self.project,
            env=self.variables,
            input=input,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def tmux(self, *arguments):
        return self.run("tmux", "-u", "-S", self.home / "tmux", *arguments).stdout

    def terminal(self, command, folder="."):
        name = f"terminal{next(self._terminals)}"
        self.tmux("new-session", "-d", "-s", name, "-x", 150, "-y", 50, "-c", self.project / folder, command)
        return Terminal(self, name)


class Terminal:
    def __init__(self, machine, name):
        self._tmux = lambda action, *arguments: machine.tmux(action, "-t", name, *arguments)

    def screen(self):
        return self._tmux("capture-pane", "-p")

    def shows(self, text):
        until(lambda: text in self.screen(), f"the screen showed {text!r}")

    def press(self, *keys):
        for key in keys:
            self._tmux("send-keys", key)
            time.sleep(0.2)

    def enter(self, text):
        self._tmux("send-keys", "-l", text)
        time.sleep(_TYPING_SECONDS)
        self.press("Enter")

    def close(self):
        self._tmux("kill-session")
