"""The engine against a naive evaluator, on random plans. `FLOWSQUARE_PLANS=5000` tries more of them."""

import asyncio
import os
from collections import Counter
from itertools import islice
from typing import Any

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from flowkit import Node, action, compute, done, each, fail, first_success, flow, gather, quorum, race, step
from flowkit.testing import TestEngine
from projections.flows.events import JoinDecided, StepCompleted, StepFailed, StepStarted
from tests.support.oracle import plan as oracle

EXAMPLES = int(os.environ.get("FLOWSQUARE_PLANS", 150))
MOST_POSSIBILITIES = 500

performed = []


class A(Exception):
    kind = "a"


class B(Exception):
    kind = "b"


ERRORS = {"a": A, "b": B}


@action
async def work(label: str, argument: str) -> str:
    performed.append((step().run_id, step().address, label, argument))
    for _ in range(sum(f"{label}{argument}".encode()) % 4 * 3):  # So that steps overtake one another.
        await asyncio.sleep(0)
    value, failure = oracle.perform(label, argument)
    if failure:
        raise ERRORS[failure[0]](failure[1])
    return value


@flow
def as_flow(plan: Any, argument: str) -> Node[str]:
    return node_of(plan, [(argument, False)])


@action
async def as_code(plan: Any, argument: str) -> str:
    return await node_of(plan, [(argument, False)])


def joined(results):
    return "+".join(f"!{result}" if isinstance(result, Exception) else result for result in results)


def node_of(plan, names):
    """`names` holds each value or reference that the plan may read, and whether it is a shared node's."""

    def read(place):
        return names[-1 - place % len(names)][0]

    def given_to(body, names=names):
        return lambda value: node_of(body, [*names, (value, False)])

    def nodes(members):
        return [node_of(member, names) for member in members]

    match plan:
        case "done", place:
            return done(read(place))
        case "fail", kind, place:
            return fail(ERRORS[kind](read(place)))
        case "step", label, place:
            return work(label, read(place))
        case "map", source:
            return node_of(source, names).map(lambda text: f"<{text}>")
        case "then", first, following:
            return node_of(first, names).then(given_to(following, [name for name in names if not name[1]]))
        case "share", shared, body:
            return node_of(body, [*names, (node_of(shared, names).use().output, True)])
        case "branch", source, then, otherwise:
            return node_of(source, names).branch(
                oracle.is_odd, then=given_to(then), otherwise=given_to(otherwise)
            )
        case "catch", body, kind, handler:
            return node_of(body, names).catch(ERRORS[kind], lambda error: given_to(handler)(error.args[0]))
        case "gather", members:
            return gather(nodes(members)).map(joined)
        case "race", members:
            return race(nodes(members))
        case "first_success", members:
            return first_success(nodes(members))
        case "quorum", needed, members:
            return quorum(needed, nodes(members)).map(joined)
        case "each", place, count, concurrency, errors, body:
            items = compute(oracle.items_of, read(place), count).output
            return each(items, given_to(body), concurrency=concurrency, errors=errors).map(joined)
        case "inline", body:
            return flow(lambda: node_of(body, names), name="inline")()
        case "child", place, body:
            return as_flow.child(body, read(place))
        case "code", place, body:
            return as_code(body, read(place))


places = st.integers(0, 2)
kinds = st.sampled_from("ab")


@st.composite
def plans(draw, size):
    """Draw a plan with about `size` leaves."""
    if size <= 1:
        label = draw(st.sampled_from(["odd", "x", "y", "x", "y", "odd", "a", "b", "done", "fail"]))
        head = {"done": ["done"], "fail": ["fail", "a"]}.get(label, ["step", label])
        return [*head, draw(places)]

    def parts(count):
        return [draw(plans(draw(st.integers(1, max(1, (size + 1) // count))))) for _ in range(count)]

    rules = "race each then share gather branch catch first_success quorum map inline child code"
    match rule := draw(st.sampled_from(rules.split())):
        case "then":
            return [rule, *parts(2)]
        case "share":
            return [rule, draw(plans(size // 3)), draw(plans(size - 1))]
        case "branch":
            return [rule, *parts(3)]
        case "catch":
            body, handler = parts(2)
            return [rule, body, draw(kinds), handler]
        case "gather" | "race" | "first_success":
            return [rule, parts(draw(st.integers(2, 3)))]
        case "quorum":
            return [rule, draw(st.integers(1, 3)), parts(3)]
        case "each":
            options = (
                st.sampled_from([3, 2, 1, 0]),
                st.sampled_from([1, None, 2]),
                st.sampled_from(["raise", "collect"]),
            )
            return [rule, draw(places), *map(draw, options), draw(plans(size // 2))]
        case "map" | "inline":
            return [rule, draw(plans(size - 1))]
        case _:
            return [rule, draw(places), draw(plans(size - 1))]


@st.composite
def observed_plans(draw):
    """Draw a plan around which a wrong choice would show: later steps read its outcome and a shared node."""
    middle = draw(plans(draw(st.integers(4, 12))))
    handled = ["catch", ["catch", middle, "a", ["done", 0]], "b", ["done", 0]]
    read_later = ["branch", handled, *([["gather", [["step", "x", 0], ["step", "y", 1]]]] * 2)]
    return draw(st.sampled_from([middle, *[["share", draw(plans(2)), read_later]] * 3]))


def run(plan, **options):
    """Return the result, the calls made, how often a step's code ran again, and the number of commits."""
    performed.clear()
    with TestEngine(flows=[as_flow, as_code, work], **options) as engine:
        try:
            result = engine.run(as_flow(plan, "in"), id="run")
        except (A, B) as error:
            result = error.kind, str(error)
        engine.settle()
        records = list(engine.journal.events())
    settled = set()
    for record in records:
        if isinstance(record.event, StepStarted | StepCompleted | StepFailed | JoinDecided):
            assert (record.stream, record.event.step) not in settled, "a settled step went on"
            if not isinstance(record.event, StepStarted):
                settled.add((record.stream, record.event.step))
    calls = Counter((label, argument) for *_, label, argument in set(performed))
    return (
        result,
        calls,
        len(performed) - len(set(performed)),
        len({record.transaction for record in records}),
    )


@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(observed_plans(), st.randoms(use_true_random=True))
@pytest.mark.slow
def test_the_engine_does_what_a_naive_evaluator_does_with_and_without_a_crash(plan, random):
    ways = list(islice(oracle.possibilities(plan, "in"), MOST_POSSIBILITIES))
    assume(len(ways) < MOST_POSSIBILITIES)

    result, calls, reruns, commits = run(plan)
    assert any(way.result == result and way.needs <= calls <= way.allows for way in ways)
    assert reruns == 0

    result, calls, _, _ = run(plan, crash_at=max(random.randint(1, commits) for _ in range(2)))
    # Code may start a sealed step before what it follows from is committed, so that may go another way later.
    lost = {call for way in ways for call in way.allows} if len(ways) > 1 and "code" in repr(plan) else set()
    kept = Counter({call: count for call, count in calls.items() if call not in lost})
    assert any(way.result == result and way.needs <= calls and kept <= way.allows for way in ways)
