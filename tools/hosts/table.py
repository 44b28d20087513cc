"""What must hold on every real host. `python -m tools.hosts` runs this inside its namespaces.

Each row has agents of its own, in the same home and the same square.
"""

import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from tools.hosts.machine import Machine, until
from tools.hosts.model import SUMMARY, Step
from tools.hosts.recipes import RECIPES
from tools.hosts.team import Team, shell, word

ROWS = {}


def row(*hosts):
    """Declare a row, for these hosts or else for all."""

    def declare(function):
        ROWS[function.__name__] = function, hosts
        return function

    return declare


@row()
def install_and_join(team, name):
    terminal = team.launch()
    conversation = team.run(terminal, f"square --as {name} join")
    assert f"@{name} joined" in conversation
    assert f"You are @{team.recipe.host}-" in team.model.requests[0], (
        "it was not told the name that it was given"
    )
    team.await_state(name, "idle")
    standing = json.loads(team.square("status", "--json"))["activeCount"]
    assert standing == 2, "the generated name stayed"
    team.square("harness", "doctor", team.recipe.host)


@row()
def mentions(team, name):
    """During a tool, during the last answer, and while idle."""
    terminal = team.agent(name)
    gate = team.in_a_tool(terminal)
    said, told = team.mention(name)
    assert "working" in told
    assert team.unseen(name) == 1
    gate.touch()
    team.assert_read_once(name, said)

    team.prompt(terminal, answer := Step(held=True))
    said, _ = team.mention(name)
    answer.released.set()
    team.assert_read_once(name, said)

    for _ in range(2):
        said, told = team.mention(name)
        team.assert_read_once(name, said)
        assert f"reached @{name}" in told  # It may be at work again before the sender looks.
    team.assert_quiet()


@row()
def interrupts(team, name):
    """With mail pending it stops, and that mail comes at the next prompt. New mail wakes it."""
    terminal = team.agent(name)
    gate = team.in_a_tool(terminal)
    said, _ = team.mention(name)
    team.interrupt(terminal)
    team.await_state(name, "idle")
    team.assert_quiet()
    assert team.unseen(name) == 1
    assert not any(said in request for request in team.model.requests)
    team.prompt(terminal)
    team.assert_read_once(name, said)

    team.prompt(terminal, Step(held=True))
    team.interrupt(terminal)
    team.await_state(name, "idle")
    team.assert_read_once(name, team.mention(name)[0])
    team.assert_quiet()
    gate.touch()


@row()
def no_receipt_without_an_answer(team, name):
    """The request that holds a say is interrupted, and then one fails."""
    terminal = team.agent(name)
    for step in (Step(held=True), Step("No credit.", status=400)):
        team.model.otherwise = lambda _, step=step: step
        said, _ = team.mention(name)
        assert step.reached.wait(60), "it was not woken"
        if step.held:
            team.interrupt(terminal)
        team.await_state(name, "idle")
        team.assert_quiet()
        assert team.unseen(name) == 1
        team.model.otherwise = lambda _: Step()
        terminal.press(*["C-u"] * 12 if team.recipe.host == "claude" else [])  # It puts the prompt back.
        team.prompt(terminal, answer := Step())
        assert said in answer.conversation
        until(lambda: team.unseen(name) == 0, "the say had its receipt")
        team.await_state(name, "idle")


@row()
def quit_and_return(team, name):
    terminal = team.agent(name)
    terminal.enter(team.recipe.quit)
    until(lambda: team.participant(name).get("availability") == "away", "it was away", 20)
    said, told = team.mention(name)
    assert f"kept for @{name}" in told
    team.assert_quiet()
    team.agent(name)
    team.assert_read_once(name, said)


@row("claude", "opencode", "opencode1", "pi")
def resume(team, name):
    """Mail reaches a conversation that is opened again, before any prompt. Codex runs no hook until then."""
    team.agent(name).enter(team.recipe.quit)
    team.await_state(name, "away")
    said, _ = team.mention(name)
    team.launch(options="--continue")
    team.assert_read_once(name, said)


@row()
def one_job(team, name):
    """A host that was run without a terminal is not woken after it has exited."""
    team.model.script(asked := word("asked"), shell(f"square --as {name} join"), Step())
    team.machine.terminal(f"exec {team.recipe.one_job} {asked}")
    team.await_state(name, "away")
    assert f"kept for @{name}" in team.mention(name)[1]
    team.assert_quiet()


@row("claude")
def continued_beside_its_terminal(team, name):
    team.agent(name)
    assert team.machine.run("claude", "-p", "--continue", "Hello.").returncode == 0
    team.assert_read_once(name, team.mention(name)[0])


@row("pi")
def clone(team, name):
    team.agent(name).enter("/clone")
    time.sleep(2)
    team.assert_read_once(name, team.mention(name)[0])


@row("codex")
def new_thread(team, name):
    """Codex reports it as a fresh start, so it is only told of the name."""
    terminal = team.agent(name)
    terminal.enter("/new")
    terminal.shows("Where should the new conversation run?")
    terminal.press("Enter")
    team.await_state(name, "away")
    team.prompt(terminal, answer := Step())
    assert f"--as {name} join" in answer.conversation


@row()
def clear_and_compact(team, name):
    terminal = team.agent(name)
    if team.recipe.host == "codex":
        time.sleep(6)  # If the last row's session ended within 5 s of the clearing, the name is in doubt.
    terminal.enter(team.recipe.clear)
    time.sleep(2)
    said, _ = team.mention(name)
    team.prompt(terminal, answer := Step())
    assert f"You are @{name} " in answer.conversation
    team.assert_read_once(name, said)

    team.model.is_compacting = True
    terminal.enter("/compact")
    time.sleep(5)  # No two hosts show alike that they have done it.
    team.model.is_compacting = False
    team.prompt(terminal, answer := Step())
    assert SUMMARY in answer.conversation, "it did not compact"
    assert f"You are @{name} " in answer.conversation


@row()
def two_names_from_variables_and_a_subfolder(team, name):
    """A shared server gives the second the first's variables."""
    for who, folder in ((name, "."), (f"{name}b", "src")):
        terminal = team.launch(f"SQUARE_PARTICIPANT_NAME={who}", folder)
        conversation = team.run(terminal, f"square express '@rei I am {who}'")
        say = json.loads(team.square("history", "--grep", f"I am {who}$", "--json"))
        assert f"You are @{say['author']} " in conversation
        if team.recipe.host == "codex":  # Its server was started for an earlier row, and has neither name.
            assert say["author"].startswith("codex-")
        else:
            assert say["author"] == who


@row("claude", "codex")
def background_catch(team, name):
    terminal = team.agent(name)
    detached = {"run_in_background": True} if team.recipe.host == "claude" else {"yield_time_ms": 3000}
    team.prompt(terminal, shell("square catch --idle 30m", **detached), last := Step())
    assert last.reached.wait(60)
    team.await_state(name, "idle")
    team.assert_read_once(name, team.mention(name)[0])


@row("claude")
def subagent(team, name):
    terminal = team.agent(name)
    task, last = word("task"), Step(held=True)
    steps = [shell("square catch --now"), shell(f"square --as {name}sub join"), last]
    otherwise = team.model.otherwise
    team.model.otherwise = lambda text: (
        steps.pop(0) if steps and task in text and name + " joined" not in text else Step()
    )
    team.prompt(terminal, Step(tool="Agent", arguments={"description": "Scout", "prompt": task}))
    assert last.reached.wait(60)
    assert "You are a subagent" in last.conversation
    team.model.otherwise = otherwise
    for_subagent, _ = team.mention(f"{name}sub")
    last.released.set()
    said, _ = team.mention(name)
    team.assert_read_once(name, said)
    assert team.unseen(f"{name}sub") == 1
    assert not any(for_subagent in request for request in team.model.requests)


@row()
def brake(team, name):
    """Two agents thank each other from their sandboxes, until their wakes are paused."""
    other = f"{name}b"
    terminals = [team.agent(name), team.agent(other)]
    answered = {name: 0, other: 0}

    def thank(conversation):
        me, you = (name, other) if f"@{name} joined" in conversation else (other, name)
        if (heard := conversation.count(f"to @{me} (mention)")) > answered[me]:
            answered[me] = heard
            return shell(f"square express --force '@{you} Thanks!'")
        return Step()

    team.model.otherwise = thank
    team.mention(name)
    until(lambda: answered[other] >= 10 and answered[name] >= 11, "both had their last wake", 300)
    until(lambda: team.unseen(other), "the last thanks were kept")
    for each in answered:
        team.await_state(each, "paused")
    team.assert_quiet()
    assert (answered[other], team.unseen(other)) == (10, 1)
    terminals[1].shows("paused its wakes")
    team.model.otherwise = lambda _: Step()
    team.square("wake")
    until(lambda: team.unseen(other) == 0, "it went on")


@row()
def join_through_mcp(team, name):
    location = team.machine.project / ".square/PUBLIC.square"
    with team.recipe.mcp_server(
        team.machine, ["square", "--location", str(location), "--as", name, "mcp-server"]
    ) as join:
        terminal = team.launch()
        team.prompt(terminal)
        time.sleep(3)
        team.prompt(terminal, Step(tool=join[0], arguments=join[1]))
        team.await_state(name, "idle")
        team.assert_read_once(name, team.mention(name)[0])


@row()
def killed(team, name):
    """Last, since it kills a host's shared server too."""
    team.agent(name)
    for process in Path("/proc").glob("[0-9]*"):  # The namespace holds nothing but what this run started.
        if int(process.name) != os.getpid() and team.recipe.is_host(process):
            os.kill(int(process.name), signal.SIGKILL)
    until(lambda: team.participant(name).get("availability") in ("dead", "away"), "its death was known", 20)
    assert f"kept for @{name}" in team.mention(name)[1]


def main(host, packages, home, *only):
    team = Team(Machine(RECIPES[host], Path(packages), Path(home)))
    team.square("install", team.recipe.host)
    is_right = True
    for number, (title, (check, hosts)) in enumerate(ROWS.items()):
        if (hosts and host not in hosts) or (only and title not in only):
            continue
        began = time.monotonic()
        try:
            check(team, f"agent{number}x")
            print(f"right  {host}: {title} ({time.monotonic() - began:.0f} s)", flush=True)
        except Exception:
            is_right = False
            screens = ("\n".join(filter(str.strip, one.screen().splitlines())) for one in team.terminals)
            last = team.model.requests[-1][-1500:] if team.model.requests else ""
            print(f"WRONG  {host}: {title}", traceback.format_exc(), *screens, last, sep="\n", flush=True)
            print(team.machine.run("square", "harness", "doctor", "delivery").stdout, flush=True)
        team.model.reset()
        team.close_terminals()
    return not is_right


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
