"""What the engine and `step().log` say, and where."""

import asyncio
import logging
import subprocess

import pytest
import structlog

from flowkit import Stuck, action, flow, gather, step, wait_for
from tests.support.running import note
from tools.harness.processes import eventually, python


def test_a_program_that_sets_nothing_up_sees_failures_on_standard_error():
    source = """
        import contextlib
        from flowkit import Engine, action, step

        @action
        def boom() -> None:
            step().log.info("quiet")
            step().log.warning("loud", count=3)
            raise ValueError("kaput\\n\\x1b[2J")

        with Engine(":memory:") as engine, contextlib.suppress(ValueError):
            engine.run(boom(), id="job")
    """
    with python(source, stderr=subprocess.PIPE) as program:
        output, errors = program.communicate()
    loud, step_failed, run_failed = errors.splitlines()
    assert (output, loud) == ("", "loud run='job' step='boom' attempt=1 count=3")
    assert step_failed.startswith("step failed run='job' step='boom' attempt=1 error='ValueError: kaput")
    assert run_failed.startswith("run failed run='job'")
    assert "\x1b" not in errors


@action
def fail_and_log() -> None:
    try:
        raise KeyError("inner")
    except KeyError:
        step().log.exception("it went %s", "wrong")
        raise


def test_lines_go_to_logging_with_their_levels_and_tracebacks(virtual, caplog):
    with pytest.raises(KeyError):
        virtual.run(fail_and_log())
    assert [(record.name, record.levelname) for record in caplog.records] == [
        ("flowkit", "ERROR"),
        ("flowkit", "WARNING"),
        ("flowkit", "ERROR"),
    ]
    assert caplog.messages[0].startswith("it went wrong")
    assert 'raise KeyError("inner")' in caplog.messages[0]


def test_lines_go_to_structlog_alone_once_it_is_configured(virtual, caplog):
    with structlog.testing.capture_logs() as entries, pytest.raises(KeyError):
        virtual.run(fail_and_log())
    structlog.reset_defaults()
    assert [entry["event"] for entry in entries] == ["it went wrong", "step failed", "run failed"]
    assert caplog.records == []


def test_a_stuck_run_is_logged_with_the_command_that_frees_it(virtual, caplog):
    with pytest.raises(Stuck):
        virtual.run(flow(lambda: fail_and_log(), name="careful", suspend_on_failure=True)(), id="c")
    assert "flowkit resume c" in caplog.messages[-1]


async def say_after_a_step(word: str) -> None:
    await note(word)
    step().log.info(word)


@action
async def chat() -> None:
    step().log.info("one")
    await say_after_a_step("two")
    await asyncio.gather(wait_for("first"), say_after_a_step("three"))
    step().log.info("four")
    await wait_for("second")
    step().log.info("five")


@action
def chat_in_a_thread() -> None:
    step().log.info("one")
    gather(note("a"), wait_for("first")).run()
    for word in ("two", "three", "four"):
        step().log.info(word)
    wait_for("second").run()
    step().log.info("five")


@pytest.mark.parametrize("code", [chat, chat_in_a_thread])
def test_a_replay_does_not_repeat_lines(engine, caplog, code):
    caplog.set_level(logging.INFO, "flowkit")
    handle = engine.start(code())
    for signal in ("first", "second"):
        eventually(lambda signal=signal: (outcome := handle.poll()) and outcome.detail == signal)
        engine.signal(handle.id, signal)
    handle.result()
    assert [message.split()[0] for message in caplog.messages] == ["one", "two", "three", "four", "five"]
