"""A say that the command or the MCP server could not write out is still unseen."""

import json
import os
import select
import subprocess
import sys

import msgspec
import pytest

from tools.harness.processes import PATIENCE, eventually, started

MORE_THAN_A_PIPE_HOLDS = "x" * 500_000


def square_as_aoi(location, *words, **options):
    return started(sys.executable, "-m", "square", "--location", location, "--as", "aoi", *words, **options)


def wait_for_output(process):
    assert select.select([process.stdout], [], [], PATIENCE)[0]


def ids(caught):
    return [one.id for one in caught.activities]


@pytest.mark.parametrize("words", [["--now"], ["--idle", "1m"], ["--id", "act/2"], ["--now", "--json"]])
def test_a_catch_into_a_closed_pipe_takes_nothing(build, location, words):
    _, rei, aoi = build("rei", "aoi", clock=None)
    rei.express("@aoi hello")
    reading, writing = os.pipe()
    os.close(reading)
    with square_as_aoi(location, "catch", *words, stdout=writing) as catching:
        os.close(writing)
        assert catching.wait(PATIENCE) != 0
    assert ids(aoi.catch()) == ["act/2"]


def test_a_catch_whose_reader_leaves_halfway_takes_nothing(build, location):
    _, rei, aoi = build("rei", "aoi", clock=None)
    rei.express(MORE_THAN_A_PIPE_HOLDS, mentions="aoi")
    with square_as_aoi(location, "catch", "--now") as catching:
        wait_for_output(catching)
        catching.stdout.close()
        assert catching.wait(PATIENCE) != 0
    assert ids(aoi.catch()) == ["act/2"]


@pytest.mark.sqlite_only  # PostgreSQL judges a lease by the server's clock.
def test_a_say_is_reserved_while_it_is_written_and_comes_back_after_a_kill(
    build, location, clock, monkeypatch
):
    _, rei, aoi = build("rei", "aoi")
    rei.express(MORE_THAN_A_PIPE_HOLDS, mentions="aoi")
    monkeypatch.setenv("SQUARE_NOW_MS", str(clock.now()))
    with square_as_aoi(location, "catch", "--now") as catching:
        wait_for_output(catching)
        rei.express("@aoi a stalled reader stops no writer")
        assert ids(aoi.catch()) == ["act/3"]
    clock.advance(5)
    assert ids(aoi.catch()) == ["act/2"]


def test_the_command_answers_as_the_library_does(build, cli):
    _, rei, aoi, kai = build("rei", "aoi", "kai")
    for number in range(5):
        rei.express(f"@aoi @kai {number}")
    for option, value in [("id", "act/4"), ("limit", 1), ("id", "act/4"), ("limit", 2), ("limit", 9)]:
        answer = json.loads(cli("--as", "aoi", "catch", "--now", f"--{option}", value, "--json").out)
        expected = json.loads(msgspec.json.encode(kai.catch(**{option: value})))
        assert answer == {"outcome": "caught", **expected}
    assert ids(aoi.catch()) == []


@pytest.mark.slow
def test_an_mcp_catch_whose_client_has_gone_takes_nothing(build, location):
    _, rei, aoi = build("rei", "aoi", clock=None)
    rei.express(MORE_THAN_A_PIPE_HOLDS, mentions="aoi")
    client = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    with square_as_aoi(location, "mcp-server", stderr=subprocess.DEVNULL) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        send(id=1, method="initialize", params=client)
        assert "result" in json.loads(server.stdout.readline())
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params={"name": "catch", "arguments": {}})
        assert server.stdout.read(1) == "{"
        server.stdout.close()
        server.stdin.close()
        eventually(lambda: server.poll() is not None)
    assert ids(aoi.catch()) == ["act/2"]
