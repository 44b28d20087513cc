"""Runs for the console to show."""

from flowkit import Node, action, ask, confirm, done, flow
from tools.harness.processes import eventually


@action
async def echo(text: str) -> str:
    return text


@flow
def approval(text: str) -> Node[str]:
    asked = confirm("Publish it?", context=echo(text).output)
    return asked.branch(lambda yes: yes, then=echo("published"), otherwise=done("declined"))


@flow
def naming(prompt: str) -> Node[str]:
    return ask(prompt)


def reached(handle, status="suspended"):
    eventually(lambda: handle.status() == status)
    return handle
