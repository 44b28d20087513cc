"""A person and real agents in one square, and what the rows of the table ask of them."""

import itertools
import json
import time

from tools.hosts.machine import until
from tools.hosts.model import Step

QUIET_SECONDS = 4
"""How long nothing must happen, where a row expects that nothing does. A wake takes under a second."""

_DIALOGS = {"Trust all and continue": ("2", "Enter"), "No, keep manual mode": ("Down", "Enter")}
_numbers = itertools.count(100)


def word(kind):
    """Return a word that no conversation holds yet."""
    return f"{kind}{next(_numbers)}x"


class Team:
    """The project's public square, where the person is `rei`."""

    def __init__(self, machine):
        self.machine = machine
        self.model = machine.model
        self.recipe = machine.recipe
        self.terminals = []
        (machine.project / ".square").mkdir()
        self.square("--location", ".square/PUBLIC.square", "build", input="A test.")
        self.square("--as", "rei", "join")

    def square(self, *arguments, input=""):
        ran = self.machine.run("square", *arguments, input=input)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def participant(self, name):
        everyone = json.loads(self.square("participants", "--limit", 100, "--json"))["participants"]
        return next((one for one in everyone if one["name"] == name), {})

    def await_state(self, name, availability):
        until(
            lambda: self.participant(name).get("availability") == availability, f"@{name} was {availability}"
        )

    def mention(self, name):
        """Say something to an agent, and return its one word and what the sender was told."""
        said = word("said")
        return said, self.square("--as", "rei", "express", "--force", f"@{name} {said}")

    def unseen(self, name):
        return self.participant(name)["pendingMentionCount"]

    def assert_read_once(self, name, said):
        """Require that the model gets a say, that it then has its receipt, and that no copy follows."""
        until(lambda: any(said in request for request in self.model.requests), "the model got the say")
        until(lambda: self.unseen(name) == 0, "the say had its receipt")
        self.await_state(name, "idle")
        copies = max(request.count(said) for request in self.model.requests)
        assert copies == 1, f"the model has {copies} copies"

    def assert_quiet(self):
        requests = len(self.model.requests)
        time.sleep(QUIET_SECONDS)
        assert len(self.model.requests) == requests, "a turn ran"

    def launch(self, variables="", folder=".", options=""):
        terminal = self.machine.terminal(f"{variables} exec {self.recipe.host} {options}", folder)
        self.terminals.append(terminal)
        until(lambda: not _answer_dialog(terminal) and self.recipe.ready in terminal.screen(), "it started")
        return terminal

    def prompt(self, terminal, *steps):
        """Give a prompt, to which the model answers with these steps. Wait until it reaches the first."""
        steps = steps or (Step(),)
        self.model.script(asked := word("asked"), *steps)
        for _ in range(4):
            _answer_dialog(terminal)
            terminal.enter(asked)
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                if steps[0].reached.wait(0.5):
                    return
                _answer_dialog(terminal)
            terminal.press("C-u")  # A host that is still starting drops keys.
        raise AssertionError("the prompt never reached the model")

    def run(self, terminal, command):
        """Have an agent run a command, and return its whole conversation afterwards."""
        self.prompt(terminal, shell(command), last := Step())
        assert last.reached.wait(60), "the command never returned"
        return last.conversation

    def agent(self, name, **options):
        """Start an agent that joins under a name, and return its terminal once it is idle."""
        terminal = self.launch(**options)
        self.run(terminal, f"square --as {name} join")
        self.await_state(name, "idle")
        return terminal

    def in_a_tool(self, terminal):
        """Have an agent wait in a tool. Return the file whose making ends that."""
        gate = self.machine.project / word("gate")
        self.prompt(terminal, shell(f"touch {gate}.in; until [ -e {gate} ]; do sleep 0.1; done"))
        until(gate.with_suffix(".in").exists, "the tool began")
        return gate

    def interrupt(self, terminal):
        if self.recipe.host == "opencode":  # Its terminal ignores the keys until it has heard of the turn.
            terminal.shows("esc interrupt")
        terminal.press(*self.recipe.interrupt)

    def close_terminals(self):
        while self.terminals:
            self.terminals.pop().close()


def _answer_dialog(terminal):
    """Answer what a host asks of a new user, and return whether it had asked anything."""
    for text, keys in _DIALOGS.items():
        if text in terminal.screen():
            time.sleep(1)
            terminal.press(*keys)
            until(lambda text=text: text not in terminal.screen(), "the dialog closed")
            return True
    return False


def shell(command, **arguments):
    return Step(command=command, arguments={"description": "A command", **arguments})
