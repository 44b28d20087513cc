"""Wirings that `mypy --strict` must accept, with the types that it must infer."""

from dataclasses import dataclass
from typing import assert_type

from flowkit import (
    Engine,
    Handle,
    Node,
    RetryPolicy,
    action,
    ask,
    compute,
    confirm,
    done,
    each,
    fail,
    first_success,
    flow,
    gather,
    prompt_flow,
    quorum,
    race,
    sleep,
    wait_for,
)


@dataclass
class Page:
    links: list[str]


@dataclass
class Message:
    text: str


@dataclass
class Reply(Message):
    calls: list[str]
    risky: bool


@action(retry=RetryPolicy(max_attempts=5), timeout=30)
async def fetch(url: str) -> Page:
    raise NotImplementedError


@action
def summarize(pages: list[Page]) -> str:
    raise NotImplementedError


@action(tier="irreversible")
def publish(text: str) -> str:
    raise NotImplementedError


@action
async def think(messages: list[Message]) -> Reply:
    raise NotImplementedError


@action
async def call_tool(call: str) -> Message:
    raise NotImplementedError


@prompt_flow(success=int)
def rate(text: str) -> str:
    return f"Rate this: {text}"


@flow
def digest(url: str) -> Node[str | None]:
    index = fetch(url)
    pages = each(index.output.links, fetch, concurrency=8)
    text = summarize(pages.output)
    return confirm("Publish it?", context=text.output).branch(
        lambda yes: yes, then=publish(text.output), otherwise=done(None)
    )


@action
async def agent(goal: str) -> str:
    messages: list[Message] = [Message(goal)]
    while (reply := await think(messages)).calls:
        if reply.risky and not await confirm(f"Run {reply.calls}?"):
            return "declined"
        messages += [reply, *await each(reply.calls, call_tool)]
    return reply.text


@flow
def recovers(url: str) -> Node[str]:
    text = fetch(url).then(lambda page: summarize([page])).catch(OSError, lambda error: done(error.filename))
    return text.branch(bool, then=publish, otherwise=fail(ValueError("empty"))).undo(publish)


def inferred(engine: Engine, page: Node[Page], text: Node[str]) -> None:
    assert_type(page.output.links[0], str)
    assert_type(page.map(lambda page: len(page.links)), Node[int])
    assert_type(compute(len, text.output), Node[int])
    assert_type(text.then(fetch), Node[Page])
    assert_type(sleep(1).then(text), Node[str])
    assert_type(text.branch(bool, then=fetch, otherwise=done()), Node[Page | None])
    assert_type(page.catch(KeyError, text), Node[Page | str])
    assert_type(gather(page, text), Node[tuple[Page, str]])
    assert_type(gather([text, text]), Node[list[str]])
    assert_type(gather(a=text, b=text), Node[dict[str, str]])
    assert_type(race(text, ask("Name?")), Node[str])
    assert_type(first_success([page]), Node[Page])
    assert_type(quorum(1, page, page), Node[list[Page]])
    assert_type(quorum(1, a=page), Node[dict[str, Page]])
    assert_type(each(["a"], fetch, errors="collect"), Node[list[Page | Exception]])
    assert_type(wait_for("page", Page), Node[Page])
    assert_type(rate("a"), Node[int])
    assert_type(digest.child("a"), Node[str | None])
    assert_type(digest.detached("a"), Node[str])
    assert_type(text.run(), str)
    assert_type(engine.run(agent("a")), str)
    assert_type(engine.start(fetch("a")), Handle[Page])
