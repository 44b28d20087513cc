"""The ways to send a value to a run that waits for "go"."""

from flowkit import ask_json, receive, wait_for


def signal(engine, run, value):
    engine.signal(run, "go", value)


def send(engine, run, value):
    engine.send(run, "go", value)


def answer(engine, run, value):
    engine.answer(engine.questions()[0].token, value)


WAYS = [(wait_for, signal), (receive, send), (ask_json, answer)]
"""Each wait, with what delivers to it."""
