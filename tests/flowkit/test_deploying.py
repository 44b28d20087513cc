"""Runs that wait while their program is edited and deployed again."""

import importlib
import json
import linecache
import sys

import pytest

from flowkit import Engine, IdentityConflict, Node, PlanError, Refused, Stuck, flow, patched
from tests.support.running import calls, parked
from tools.harness.processes import command

APP = """
from dataclasses import dataclass

import msgspec, pydantic
from flowkit import *
from tests.support.running import calls

@dataclass
class Quote:
    cents: int
    currency: str = "EUR"  # quote

class Options(pydantic.BaseModel):
    model: str
    effort: int = 1  # options

class Line(msgspec.Struct):
    text: str  # line

@action
def quote(options: Options, rounding: int = 1) -> Quote:
    calls.append("quote")
    return Quote(100)

@action
def audit(what: str = "") -> None:
    calls.append("audit")

@action
def print_line(line: Line, quoted: Quote) -> str:
    calls.append(line.text)
    return line.text

@action(tier="irreversible")
def email(quoted: Quote, subject: str) -> None:
    calls.append("email")

@action
def recall() -> None:
    calls.append("recall")

@flow
def pay(quoted: Quote) -> Node[str]:
    return done(f"paid {quoted.cents}")

@flow
def planned(customer: str, rush: bool = False) -> Node[str]:
    quoted = quote(Options(model=customer))
    lines = each([Line("a"), Line("b")], lambda line: print_line(line, quoted.output))
    ready = lines  # insert
    sent = ready.then(email(quoted.output, "Your quote").undo(recall()))
    answer = sent.then(race(confirm("Pay?", name="pay"), wait_for("never", bool)))
    return answer.branch(bool, then=pay.to(quoted.output), otherwise=fail(LookupError()))

@action
async def coded(customer: str, rush: bool = False) -> str:
    quoted = await quote(Options(model=customer))
    await each([Line("a"), Line("b")], lambda line: print_line(line, quoted))
    pass  # insert
    await email(quoted, "Your quote").undo(recall())
    if not await race(confirm("Pay?", name="pay"), wait_for("never", bool)):
        raise LookupError
    return await pay(quoted)
"""
FIRST = ["a", "b", "email", "quote"]
INSERTED = [("ready = lines  # insert", "ready = lines.then(audit())"), ("pass  # insert", "await audit()")]

both_ways = pytest.mark.parametrize("program", ["planned", "coded"])


@pytest.fixture
def deploy(tmp_path, monkeypatch, open_engine):
    """Close the worker, edit the program, and return it. `deploy.engine()` opens the next worker."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    engines = []

    def deploy(*edits):
        source = APP
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        while engines:
            engines.pop().close()
        (tmp_path / "shop.py").write_text(source)
        importlib.invalidate_caches()
        linecache.clearcache()
        sys.modules.pop("shop", None)
        deploy.app = importlib.import_module("shop")
        return deploy

    def engine(**options):
        engines.append(open_engine(flows=[deploy.app.planned, deploy.app.coded], **options))
        return engines[-1]

    def start(program):
        parked(engine().start(getattr(deploy.app, program)("rei"), id="run"))

    def answer(yes=True, **options):
        (web := engine(worker=False)).answer(web.questions()[0].token, yes)
        return engine(**options).handle("run")

    deploy.engine, deploy.start, deploy.answer = engine, start, answer
    yield deploy
    sys.modules.pop("shop", None)


HARMLESS = {
    "a field of a result": ("  # quote", '\n    note: str = ""'),
    "a field of a model": ("  # options", "\n    tags: list[str] = pydantic.Field(default_factory=list)"),
    "a field with a factory": (
        "  # line",
        "\n    tags: list[str] = msgspec.field(default_factory=lambda: ['a'])",
    ),
    "a field of an item": ("  # line", "\n    bold: bool = False"),
    "a parameter of a step": ("subject: str)", "subject: str, copy: str | None = None)"),
    "a parameter of the run": ("rush: bool = False", "rush: bool = False, gift: bool = False"),
    "a default of a step": ("rounding: int = 1", "rounding: int = 5"),
    "a default of the run": ("rush: bool = False", "rush: bool = True"),
    "a default of a model": ("effort: int = 1", "effort: int = 2"),
    "a default of a result": ('"EUR"', '"USD"'),
    "the words of a named question": ("Pay?", "Shall we pay?"),
}


@both_ways
@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_a_parked_run_goes_on_and_repeats_nothing(deploy, program, edit):
    deploy().start(program)
    assert deploy(edit).answer().result() == "paid 100"
    assert sorted(calls) == FIRST
    assert deploy.engine().run(getattr(deploy.app, program)("rei"), id="run") == "paid 100"


@both_ways
@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_a_queued_run_goes_on(deploy, program, edit):
    deploy().engine(worker=False).start(getattr(deploy.app, program)("rei"), id="run")
    parked(deploy(edit).engine().handle("run"))
    assert (deploy.answer().result(), sorted(calls)) == ("paid 100", FIRST)


def test_another_input_is_still_another_run(deploy):
    deploy().engine(worker=False).start(deploy.app.coded("rei", True), id="run")
    with pytest.raises(IdentityConflict):
        deploy.engine(worker=False).start(deploy.app.coded("rei"), id="run")


@both_ways
@pytest.mark.parametrize(
    "edit",
    [
        ("  # quote", "\n    note: str = dataclasses.field(kw_only=True)"),
        ("model=customer", "model=customer, effort=9"),
        ("@action\ndef quote", "@action(version=2)\ndef quote"),
        ('name="pay"', 'name="pay", context="another order"'),
    ],
)
def test_an_edit_that_changes_a_step_is_declined(deploy, program, edit):
    deploy().start(program)
    with pytest.raises(Stuck):
        deploy(edit, ("import msgspec", "import dataclasses, msgspec")).answer().result()
    assert sorted(calls) == FIRST


@both_ways
@pytest.mark.parametrize("yes", [True, False])
def test_adopting_an_inserted_step_keeps_the_email_its_undo_and_the_answer(deploy, program, yes):
    deploy().start(program)
    handle = parked(deploy(*INSERTED).answer(yes), "plan_changed")
    assert sorted(calls) == FIRST
    handle.adopt()
    parked(handle, "completed" if yes else "failed")
    assert sorted(calls) == sorted([*FIRST, "audit", *([] if yes else ["recall"])])


@both_ways
def test_an_adopted_run_survives_its_next_park_and_another_edit(deploy, program):
    deploy().start(program)
    engine = deploy(*INSERTED).engine()
    engine.handle("run").resume()
    parked(engine.handle("run"), "plan_changed").adopt()
    parked(engine.handle("run"))
    assert deploy(*INSERTED, HARMLESS["a field of a result"]).answer().result() == "paid 100"
    assert sorted(calls) == sorted([*FIRST, "audit"])


@both_ways
@pytest.mark.parametrize(("consent", "emails"), [({"keep": ["email"]}, 1), ({"repeat": ["email"]}, 2)])
def test_a_changed_irreversible_step_is_named_first_and_then_kept_or_repeated(
    deploy, program, consent, emails
):
    deploy().start(program)
    handle = parked(deploy(("Your quote", "Our offer")).answer(), "plan_changed")
    assert "Our offer" in handle.poll().detail or "lose email" in handle.poll().detail
    with pytest.raises(Refused, match=r"repeat the irreversible (coded/)?email.*`keep`"):
        handle.adopt()
    prefix = "coded/" if program == "coded" else ""
    handle.adopt(**{how: [prefix + name for name in names] for how, names in consent.items()})
    assert (handle.result(), calls.count("email"), calls.count("quote")) == ("paid 100", emails, 1)


def test_an_irreversible_step_that_changes_behind_an_inserted_one_is_not_repeated_unasked(deploy):
    deploy().start("coded")
    handle = parked(deploy(*INSERTED, ("Your quote", "Our offer")).answer(), "plan_changed")
    handle.adopt()
    with pytest.raises(Stuck, match=r"Your quote.*Our offer"):
        handle.result()
    assert calls.count("email") == 1


def test_nor_is_one_within_a_fan_out(deploy):
    mailing = (
        'await email(quoted, "Your quote").undo(recall())',
        'await each([quoted], lambda q: email(q, "Hi"))',
    )
    deploy(mailing).start("coded")
    handle = parked(deploy(*INSERTED, mailing, ('"Hi"', '"Hello"')).answer(), "plan_changed")
    handle.adopt()
    with pytest.raises(Stuck, match=r"Hi.*Hello"):
        handle.result()
    handle.adopt(repeat=["email"])
    assert (handle.result(), calls.count("email")) == ("paid 100", 2)


EMAILED = 'email(quoted.output, "Your quote").undo(recall())'
AWAITED = 'email(quoted, "Your quote").undo(recall())'
MAILERS = (
    "@flow\ndef pay(",
    """
@action
async def helper(quoted: Quote) -> None:
    await email(quoted, "Your quote")

@flow
def mailing(quoted: Quote) -> Node[None]:
    return email(quoted, "Your quote")

@flow
def pay(""",
)


def test_an_undo_of_several_steps_runs_once_after_an_adoption(deploy):
    both = (EMAILED, 'audit("x").then(email(quoted.output, "Your quote")).undo(recall())')
    deploy(both).start("planned")
    handle = parked(deploy(both, *INSERTED).answer(False), "plan_changed")
    handle.adopt()
    parked(handle, "failed")
    assert (calls.count("email"), calls.count("recall")) == (1, 1)


@pytest.mark.parametrize("moved", ["helper(quoted)", "mailing.child(quoted)"])
def test_an_irreversible_call_that_has_moved_is_not_repeated_unasked(deploy, moved):
    deploy(MAILERS).start("coded")
    handle = parked(deploy(MAILERS, (AWAITED, moved)).answer(), "plan_changed")
    handle.adopt()
    with pytest.raises(Stuck, match="may repeat a step"):
        handle.result()
    assert calls.count("email") == 1


def test_a_kept_step_that_could_stand_for_either_of_two_calls_is_refused(deploy):
    deploy().start("planned")
    twice = (EMAILED, 'email(quoted.output, "One").then(email(quoted.output, "Two"))')
    with pytest.raises(Refused, match="not clear which"):
        deploy(twice).engine().handle("run").adopt(keep=["email"])


def test_plain_code_can_be_adopted_before_any_worker_has_declined_it(deploy):
    deploy().start("coded")
    deploy(*INSERTED).engine(worker=False).handle("run").adopt()
    assert (deploy.answer().result(), sorted(calls)) == ("paid 100", sorted([*FIRST, "audit"]))


def test_adopting_a_longer_list_runs_only_its_new_item(deploy):
    deploy().start("planned")
    longer = ('[Line("a"), Line("b")]', '[Line("c"), Line("b"), Line("a")]')
    handle = parked(deploy(longer).answer(), "plan_changed")
    handle.adopt()
    assert (handle.result(), sorted(calls)) == ("paid 100", sorted([*FIRST, "c"]))


@pytest.mark.parametrize(
    "source",
    ['done(Line("c"))', 'compute(lambda _, line: line, quoted.output, Line("c"))', "quoted.map(lambda _: C)"],
)
def test_a_record_that_a_plan_holds_may_gain_a_field(deploy, source):
    held = [
        ("ready = lines  # insert", f"ready = lines.then(print_line({source}.output, quoted.output))"),
        ("@action\ndef quote", 'C = Line("c")\n\n@action\ndef quote'),
    ]
    deploy(*held).start("planned")
    assert deploy(*held, HARMLESS["a field of an item"]).answer().result() == "paid 100"
    assert sorted(calls) == sorted([*FIRST, "c"])


def test_an_answer_is_kept_when_its_type_gains_an_optional_field(deploy):

    first = ("ready = lines  # insert", 'ready = lines.then(ask_json("Text?", Line, name="line"))')
    deploy(first).start("planned")
    parked(deploy.answer({"text": "hi"}))
    assert deploy(first, HARMLESS["a field of an item"]).answer().result() == "paid 100"
    assert sorted(calls) == FIRST


def test_only_a_finished_step_can_be_kept(deploy):
    deploy().start("planned")
    with pytest.raises(Refused, match="no result to keep"):
        deploy.engine().handle("run").adopt(keep=["confirm"])


def test_a_worker_that_may_adopt_takes_an_inserted_step(deploy):
    deploy().start("planned")
    assert deploy(*INSERTED).answer(on_plan_change="adopt").result() == "paid 100"
    assert sorted(calls) == sorted([*FIRST, "audit"])


BEFORE = ("pass  # insert", 'await audit("before") if await patched("audit") else None')
AFTER = (
    "return await pay(",
    'await audit("after") if await patched("later") else None\n    return await pay(',
)


def test_a_patch_is_false_only_for_runs_that_are_past_it(deploy):
    deploy().start("coded")
    assert deploy(BEFORE, AFTER).answer().result() == "paid 100"
    assert calls.count("audit") == 1
    calls.clear()
    engine = deploy.engine()
    handle = parked(engine.start(deploy.app.coded("new")))
    engine.answer(engine.questions()[0].token, True)
    assert (handle.result(), calls.count("audit")) == ("paid 100", 2)


LOOP = """
@action
def looping() -> list[bool]:
    seen = []
    for _ in range(3):
        seen.append(False)
        receive("next").run()
    return seen

@flow
def pay("""


def test_a_patch_in_a_loop_stays_false_for_an_old_run(deploy):
    engine = deploy(("\n@flow\ndef pay(", LOOP)).engine()
    parked(engine.start(deploy.app.looping(), id="run"))
    edited = LOOP.replace("(False)", '(patched("loop").run())')
    engine = deploy(("\n@flow\ndef pay(", edited)).engine()
    handle = engine.start(deploy.app.looping(), id="run")
    for _ in range(3):
        engine.send("run", "next", None)
    assert handle.result() == [False] * 3


def test_a_patch_in_a_flow_is_refused(virtual):
    @flow
    def changed() -> Node[bool]:
        return patched("new")

    with pytest.raises(PlanError, match="patched is for an action's code"):
        virtual.run(changed())


@pytest.mark.parametrize(
    ("edits", "fault"),
    [
        ([HARMLESS["a field of a result"], BEFORE], None),
        (INSERTED, "asks for audit instead"),
        ([("pass  # insert", "1 / 0")], "raises ZeroDivisionError"),
        ([("pass  # insert", "return ''")], "no longer runs coded/email"),
    ],
)
def test_check_judges_plain_code_only_by_replaying_it(deploy, location, tmp_path, edits, fault):
    def check(*options):
        done = command("flowkit", "check", tmp_path / "shop.py", "--journal", location, "--json", *options)
        return done.returncode, json.loads(done.stdout)

    def position():
        with Engine(location, worker=False) as engine, engine.journal.read() as tx:
            return tx.position

    deploy().start("coded")
    deploy(*edits, ("from tests.support.running import calls", "calls = None  # A step that ran would fail."))
    before = position()
    assert check() == (1, {"checked": 1, "stranded": [], "unforeseen": ["run"]})
    code, report = check("--replay")
    assert (code, report["unforeseen"], position()) == (1 if fault else 0, [], before)
    assert [fault in each["why"] for each in report["stranded"]] == ([True] if fault else [])


def test_check_replays_the_callbacks_of_a_plan(deploy, location, tmp_path, monkeypatch):
    looked_up = [
        (EMAILED, "email(quoted.output, quoted.map(lambda _: os.environ['SUBJECT']).output)"),
        ("import msgspec", "import os, msgspec"),
    ]
    monkeypatch.setenv("SUBJECT", "Hi")
    deploy(*looked_up).start("planned")
    deploy(*looked_up)
    monkeypatch.setenv("SUBJECT", "Hello")
    done = command("flowkit", "check", tmp_path / "shop.py", "--journal", location, "--replay")
    assert done.returncode == 1
    assert "Hello" in done.stdout
