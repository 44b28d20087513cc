"""The pure functions give the outputs that were recorded from the original."""

import json

import pytest

from flowkit.authority.capabilities import Ceiling, Pattern
from flowkit.authority.effects import Effects, covered, narrowing_fault
from flowkit.errors import Defect
from flowkit.fault import Declined, Fault, FaultState
from flowkit.retry import GiveUp, RetryPolicy
from flowkit.stall import Stall, StallState
from flowkit.values.answers import answer_fault, schema_fault
from flowkit.waits.poll import check_schedule, poll_delay

pytestmark = pytest.mark.reference

POLICY_FIELDS = {
    "initial_ms": "initial",
    "factor": "factor",
    "max_ms": "max_delay",
    "max_attempts": "max_attempts",
    "expiration_ms": "expiration",
    "jitter_ratio": "jitter",
    "non_retryable": "non_retryable",
}


def expand(found):
    if "$number" in found and "note" in found:  # The file's own legend.
        return found
    if "$number" in found:
        return float(found["$number"])
    if "$repeat" in found:
        return found["$repeat"] * found["times"]
    if "$array" in found:
        return [found["$array"]] * found["times"]
    if "$object" in found:
        return {f"k{i}": found["$object"] for i in range(found["times"])}
    if "$nest" in found:
        value = found["$nest"]
        for _ in range(found["times"]):
            value = [value]
        return value
    return found


@pytest.fixture(scope="module")
def vectors(reference_data):
    return json.loads((reference_data / "flow-vectors.json").read_bytes(), object_hook=expand)


def refused_field(make, *arguments, **options):
    try:
        make(*arguments, **options)
    except ValueError as error:
        return str(error).split()[0]
    return None


def make_policy(policy):
    return RetryPolicy(
        **{
            POLICY_FIELDS[key]: value / 1000 if key.endswith("_ms") else value
            for key, value in policy.items()
        }
    )


def roughly(delay):
    return None if delay is None else pytest.approx(delay, rel=1e-12, abs=0)


def retry_make(policy):
    theirs = {ours: name for name, ours in POLICY_FIELDS.items()} | {None: None}
    return {"refused_field": theirs[refused_field(make_policy, policy)]}


def retry_next_delay(policy, attempt, **options):
    # The original answers "none" for an invalid policy. Here one cannot be made at all.
    if refused_field(make_policy, policy):
        return {"delay_ms": None}
    return {"delay_ms": roughly(make_policy(policy).next_delay(attempt, **options))}


def retry_decide(policy, attempt, error_tag, **options):
    if refused_field(make_policy, policy):
        return {"decision": "give_up", "reason": "exhausted"}
    # The integrity verdicts of the original's store are defects here.
    base = Defect if str(error_tag).startswith("@smthrs/engine-store/") else Exception
    decision = make_policy(policy).decide(attempt, type(error_tag or "Untagged", (base,), {})(), **options)
    if isinstance(decision, GiveUp):
        return {"decision": "give_up", "reason": decision.reason}
    return {"decision": "retry_after", "delay_ms": roughly(decision)}


def poll_make(**options):
    field = refused_field(check_schedule, **options)
    return {"refused": "interval_ms" if field == "interval" else field}


def human_validate(request, value):
    # Python's None means "no schema", so a supplied null can only be put to the schema check.
    if request["kind"] == "json" and request.get("schema", {}) is None:
        return {"accepted": schema_fault(None) is None}
    return {"accepted": answer_fault(value, **request) is None}


def fault_respond(fault, state):
    tag = Fault.of(Declined()).tag if fault["tag"] == "coding/Error/declined" else fault["tag"]
    return {"response": Fault(fault["class"], tag).respond(FaultState(**state))}


def stall_observe(policy, observations):
    stall, state, rounds = Stall(**policy), StallState(), []
    for observation in observations:
        state, verdict = stall.observe(state, **observation)
        streaks = {name: getattr(getattr(state, name), "rounds", 0) for name in ("tree", "checks", "output")}
        stalled = verdict and {"signal": verdict.signal, "rounds": verdict.rounds, "on": verdict.on}
        rounds.append({"streaks": streaks, "stalled": stalled})
    return {"rounds": rounds}


def capability_parse(text):
    found = Pattern.parse(text)
    return {"pattern": found and {"action": found.operation, "resource": found.resource}}


def effect_narrow(envelope, step):
    violation = narrowing_fault(Effects(**envelope), Effects(**step))
    return {"code": violation and violation.code, "paths": list(violation.paths) if violation else []}


SECTIONS = {
    "retry_make": retry_make,
    "retry_next_delay": retry_next_delay,
    "retry_decide": retry_decide,
    "poll_delay": lambda **options: {"delay_ms": roughly(poll_delay(**options))},
    "poll_make": poll_make,
    "human_validate": human_validate,
    "human_validate_schema": lambda schema: {"accepted": schema_fault(schema) is None},
    "fault_respond": fault_respond,
    "stall_observe": stall_observe,
    "capability_parse": capability_parse,
    "capability_matches": lambda pattern, action, resource: {
        "matches": Ceiling().narrow([pattern]).allows(action, resource)
    },
    "capability_subsumes": lambda outer, inner: {"subsumes": not Ceiling().narrow([outer]).outside([inner])},
    "effect_covers": lambda entry, path: {"covers": covered([entry], path)},
    "effect_narrow": effect_narrow,
}


def test_no_section_is_left_out(vectors):
    assert {name for name, cases in vectors.items() if cases} == {"about", *SECTIONS}


@pytest.mark.parametrize("section", SECTIONS)
def test_every_case_gives_the_recorded_output(vectors, section):
    wrong = [
        f"case {number}: {case['input']!r:.300} gave {actual}, not {case['expected']}"
        for number, case in enumerate(vectors[section])
        if (actual := SECTIONS[section](**case["input"])) != case["expected"]
    ]
    assert not wrong, "\n".join(wrong)
