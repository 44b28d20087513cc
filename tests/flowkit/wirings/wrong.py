"""Wirings that `mypy --strict` must reject. It reports an `ignore` that silences nothing."""

from flowkit import Engine, Node, action, compute, confirm, done, each, flow, gather, race, wait_for
from tests.flowkit.wirings.right import Page, digest, fetch, publish, rate, summarize


def arguments(page: Node[Page], text: Node[str]) -> None:
    fetch(1)  # type: ignore[arg-type]
    fetch()  # type: ignore[call-arg]
    fetch(address="a")  # type: ignore[call-arg]
    fetch(text)  # type: ignore[arg-type]
    fetch(page.output)  # type: ignore[arg-type]
    fetch(page.output.lnks[0])  # type: ignore[attr-defined]
    fetch(page.links[0])  # type: ignore[attr-defined]
    fetch(gather(page, text).output[0])  # type: ignore[arg-type]
    fetch(gather(text, text)[0])  # type: ignore[index]
    fetch(wait_for("count", int).output)  # type: ignore[arg-type]
    fetch(rate("a").output)  # type: ignore[arg-type]
    publish(digest("a").output)  # type: ignore[arg-type]
    summarize(each(["a"], fetch, errors="collect").output)  # type: ignore[arg-type]
    digest.child(1)  # type: ignore[arg-type]
    digest.to()  # type: ignore[call-arg]


def combinators(page: Node[Page], text: Node[str]) -> None:
    page.then(publish)  # type: ignore[arg-type]
    page.then(text.output)  # type: ignore[arg-type]
    page.map(lambda page: page.title)  # type: ignore[attr-defined]
    page.undo(publish)  # type: ignore[arg-type]
    page.branch(bool, then=text)  # type: ignore[call-arg]
    page.branch(bool, then=publish, otherwise=text)  # type: ignore[arg-type]
    page.catch(KeyError, lambda error: done(error.errno))  # type: ignore[attr-defined]
    page.catch(str, text)  # type: ignore[type-var]
    compute(str.upper, page.output)  # type: ignore[arg-type]
    each([1], fetch)  # type: ignore[arg-type]
    each(page, fetch)  # type: ignore[call-overload]
    race(page.output)  # type: ignore[arg-type]


@flow
def returns_another_type() -> Node[str]:
    return fetch("a")  # type: ignore[return-value]


@flow
def returns_an_output() -> Node[str]:
    return publish("a").output  # type: ignore[return-value]


@flow
def forgets_an_arm() -> Node[str]:
    return confirm("Go?").branch(bool, then=publish("a"), otherwise=done(None))  # type: ignore[arg-type]


@flow  # type: ignore[arg-type]
def returns_a_value() -> str:
    return "a"


action(tier="safe")  # type: ignore[call-overload]
action(retry=3)  # type: ignore[call-overload]


@action
async def forgets_to_await() -> str:

    return publish("a")  # type: ignore[return-value]


def around_the_engine(engine: Engine) -> int:
    fetch.implement(lambda url: "no page")  # type: ignore[arg-type]
    engine.run(digest)  # type: ignore[arg-type]
    return engine.run(publish("a"))  # type: ignore[return-value]
