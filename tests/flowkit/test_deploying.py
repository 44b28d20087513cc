"""Runs that wait while their program is edited and deployed again."""

import importlib
import json
import linecache
import sys
from pathlib import Path

import pytest

from flowkit import Engine, IdentityConflict, Node, PlanError, Refused, Stuck, flow, patched
from journal import Journal, ManualClock
from journal.transfer import import_log
from tests.support.running import calls, parked
from tools.evidence.parked_edits import APP, PROGRAMS
from tools.harness.processes import command, eventually

FIRST = ["a", "b", "email", "quote"]
INSERTED = [("ready = lines  # insert", "ready = lines.then(audit())"), ("pass  # insert", "await audit()")]

both_ways = pytest.mark.parametrize("program", ["planned", "coded"])


@pytest.fixture
def deploy(tmp_path, monkeypatch, open_engine, location):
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
        engines.append(open_engine(flows=[getattr(deploy.app, each) for each in PROGRAMS], **options))
        return engines[-1]

    def start(program):
        parked((worker := engine()).start(deploy.app.start(program), id="run"))
        eventually(lambda: worker.questions() and all(run.status == "suspended" for run in worker.runs()))

    def start_under_first_release(program):
        pinned = Path(__file__).parents[1] / "compat" / "pinned" / f"format-1-edits-{program}.jsonl"
        with Journal(location) as journal, pinned.open("rb") as file:
            import_log(file, journal)

    def answer(yes=True, **options):
        (web := engine(worker=False)).answer(web.questions()[0].token, yes)
        return engine(**options).handle("run")

    deploy.engine, deploy.start, deploy.answer = engine, start, answer
    deploy.start_under_first_release = start_under_first_release
    yield deploy
    sys.modules.pop("shop", None)


HARMLESS = {
    "a field of a result": ("  # quote", '\n    note: str = ""'),
    "a field of a model": ("  # options", "\n    tags: list[str] = pydantic.Field(default_factory=list)"),
    "a field with a factory": (
        "  # line",
        "\n    tags: list[str] = msgspec.field(default_factory=lambda: ['a'])",
    ),
    "a factory of constants": (
        "  # line",
        "\n    price: Quote = msgspec.field(default_factory=lambda: Quote(0))",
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
@pytest.mark.slow
def test_a_parked_run_goes_on_and_repeats_nothing(deploy, program, edit):
    deploy().start(program)
    assert deploy(edit).answer().result() == "paid 100"
    assert sorted(calls) == FIRST
    assert deploy.engine().run(getattr(deploy.app, program)("rei"), id="run") == "paid 100"


@both_ways
@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.slow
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
@pytest.mark.slow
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


# Records within records, in children, fan-outs, inline flows and undos

orders = pytest.mark.parametrize("program", ["planned_order", "coded_order"])
NEW = [
    ("  # item", "\n    note: str = ''"),
    ("  # box", "\n    tags: list[str] = []"),
    ("  # order", "\n    gift: Item | None = None"),
    ("  # address", "\n    zip: NotRequired[str]"),
    ("padding: int = 1", "padding: int = 1, foam: bool = False"),
    ("unit: str) -> int", "unit: str, digits: int = 0) -> int"),
    ('reason: str = "undone"', 'reason: str = "undone", by: str = ""'),
    ("cover: int = 10", "cover: int = 10, excess: int = 0"),
]
CHANGED = [
    ("count: int = 1", "count: int = 2"),
    ('"paper"', '"cloth"'),
    ('"slow"', '"fast"'),
    ("padding: int = 1", "padding: int = 3"),
    ('"post"', '"courier"'),
    ('"kg"', '"lb"'),
    ("cover: int = 10", "cover: int = 20"),
]
VARYING = [
    ("  # box", "\n    id: UUID = msgspec.field(default_factory=uuid4)"),
    ("  # order", "\n    made: datetime = pydantic.Field(default_factory=datetime.now)"),
]
EDITS = {"new": NEW, "changed": CHANGED, "both": NEW + CHANGED, "varying": VARYING}
EDITS |= {"all": [*(edit for edit in NEW if edit[0] not in dict(VARYING)), *CHANGED, *VARYING]}
SHIPPED = ["pack", "ship", "ship", "weigh", "weigh"]


def finish_order(deploy, edits):
    """Answer, let the run park once more, restart, and say whether two steps were given the same values."""
    deploy(*edits).answer()
    eventually(lambda: "stamp" in calls)
    deploy(*edits).engine(worker=False).signal("run", "again")
    return deploy.engine().handle("run").result()


@orders
@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
@pytest.mark.slow
def test_any_mix_of_edits_repeats_nothing_and_keeps_values_steady(deploy, program, edits):
    deploy().start(program)
    assert finish_order(deploy, edits) is True
    assert sorted(calls) == sorted([*SHIPPED, "stamp", "stamp"])


@orders
@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
@pytest.mark.slow
def test_any_mix_of_edits_undoes_each_step_once(deploy, program, edits):
    deploy().start(program)
    with pytest.raises(LookupError):
        deploy(*edits).answer(False).result()
    assert sorted(calls) == sorted([*SHIPPED, "unship", "unship"])


@orders
@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
@pytest.mark.slow
def test_a_queued_run_survives_any_mix_of_edits(deploy, program, edits):
    deploy().engine(worker=False).start(deploy.app.start(program), id="run")
    eventually(deploy(*edits).engine().questions)
    assert finish_order(deploy, edits) is True
    assert (calls.count("pack"), calls.count("ship")) == (1, 2)


@orders
def test_a_run_survives_one_deployment_after_another(deploy, program):
    deploy().start(program)
    deploy(*NEW).answer()
    eventually(lambda: "stamp" in calls)
    later = [
        *NEW,
        *CHANGED,
        ("note: str = ''", "note: str = 'none'"),
        ("foam: bool = False", "foam: bool = True"),
    ]
    deploy(*later).engine(worker=False).signal("run", "again")
    parked(deploy.engine().handle("run"), "completed")
    assert sorted(calls) == sorted([*SHIPPED, "stamp", "stamp"])


@orders
def test_the_same_call_still_joins_its_run_and_another_does_not(deploy, program):
    deploy().engine(worker=False).start(deploy.app.start(program), id="run")
    web, app = deploy(*NEW, *CHANGED).engine(worker=False), deploy.app
    assert web.start(app.start(program), id="run").id == "run"
    with pytest.raises(IdentityConflict):
        web.start(getattr(app, program)(app.Order(customer="rei", extras=[app.Item("pen", 3)])), id="run")


REAL_CHANGES = {
    "a field": ('Item("card")', 'Item("card", 7)'),
    "a new field": ('Item("card")', 'Item("card", note="hi")'),
    "a new parameter": ('Item("card")', 'Item("card"), foam=True'),
    "a field within a fan-out": ('Item("label")', 'Item("label", 7)'),
    "a version": ("@action\ndef pack", "@action(version=2)\ndef pack"),
}


@orders
@pytest.mark.parametrize("change", REAL_CHANGES.values(), ids=REAL_CHANGES)
@pytest.mark.parametrize("began", ["start", "start_under_first_release"])
@pytest.mark.slow
def test_what_the_caller_changes_among_harmless_edits_is_declined(deploy, program, change, began):
    getattr(deploy(), began)(program)
    calls.clear()
    with pytest.raises(Stuck):
        deploy(*NEW, *(CHANGED if began == "start" else ()), change).answer().result(60)
    assert calls == []


@both_ways
def test_a_given_argument_that_changes_along_with_its_default_is_declined(deploy, program):
    given = ("model=customer))", "model=customer), 1)")
    deploy(given).start(program)
    with pytest.raises(Stuck):
        deploy(given, ("), 1)", "), 5)"), HARMLESS["a default of a step"]).answer().result()


@both_ways
def test_a_default_may_become_the_value_that_some_callers_gave(deploy, program):
    edits = [
        ("  # line", "\n    bold: bool = False"),
        ('Line("b")]', 'Line("b", True)]'),
        ('def audit(what: str = "")', "def audit(what: list[Line])"),
        ("lines  # insert", 'lines.then(audit([Line("x"), Line("y", True)]))'),
        ("pass  # insert", 'await audit([Line("x"), Line("y", True)])'),
    ]
    deploy(*edits).start(program)
    handle = deploy(*edits, ("bold: bool = False", "bold: bool = True\n    size: int = 9")).answer()
    assert (handle.result(), sorted(calls)) == ("paid 100", sorted([*FIRST, "audit"]))


def test_calls_of_several_tasks_keep_their_own_results(deploy):
    tasks = [
        ("import msgspec", "import asyncio, msgspec"),
        ("pass  # insert", "both = await asyncio.gather(*(print_line(Line(text), quoted) for text in 'xy'))"),
        ("return await pay(quoted)", "return ''.join(both)"),
    ]
    deploy(*tasks).start("coded")
    edits = [
        HARMLESS[name] for name in ("a field of an item", "a default of a result", "a field of a result")
    ]
    assert (deploy(*tasks, *edits).answer().result(), sorted(calls)) == ("xy", sorted([*FIRST, "x", "y"]))


@both_ways
@pytest.mark.parametrize(
    "edit",
    [
        ("  # quote", "\n    id: UUID = field(default_factory=uuid4)"),
        ("  # options", "\n    id: UUID = pydantic.Field(default_factory=uuid4)"),
    ],
    ids=["a result", "a model in the code"],
)
def test_a_record_may_gain_a_field_whose_factory_varies(deploy, program, edit):
    deploy().start(program)
    assert (deploy(edit).answer().result(), sorted(calls)) == ("paid 100", FIRST)


@both_ways
def test_a_varying_field_that_the_code_may_have_given_is_declined(deploy, program):
    deploy().start(program)
    with pytest.raises(Stuck):
        deploy(("  # line", "\n    id: UUID = msgspec.field(default_factory=uuid4)")).answer().result()
    assert sorted(calls) == FIRST


@both_ways
def test_an_action_that_is_midway_keeps_its_defaults(deploy, program):
    asking = """
@action
async def asking(what: str = "first") -> str:
    await audit(what)
    if await confirm("Go on?"):
        calls.append(what)
    return what

@flow
def pay("""
    edits = [("\n@flow\ndef pay(", asking), *((old, new.replace("audit", "asking")) for old, new in INSERTED)]
    deploy(*edits).start(program)
    deploy(*edits, ('"first"', '"second"')).answer()
    eventually(deploy.engine(worker=False).questions)
    assert deploy.answer().result() == "paid 100"
    assert (set(calls) - set(FIRST), calls.count("audit")) == ({"audit", "first"}, 1)


def test_a_renamed_enum_is_no_change_but_another_member_of_a_union_is(deploy):
    pets = """
import enum

class Size(enum.Enum):
    BIG = 1

@dataclass
class Cat:
    size: Size

@dataclass
class Dog:
    size: Size

@action
def find() -> Cat:
    return Cat(Size.BIG)

@action
def groom(pet: Cat) -> None:
    calls.append("groom")

@action
def feed(pet: Cat | Dog) -> None:
    calls.append("feed")

@flow
def pay("""
    used = (
        "lines  # insert",
        "lines.then(groom(find().output)).then(feed(quoted.map(lambda _: pets[0]).output))",
    )
    listed = ("@flow\ndef weighing", "pets = [Dog(Size.BIG)]\n\n@flow\ndef weighing")
    edits = [("\n@flow\ndef pay(", pets), used, listed]
    deploy(*edits).start("planned")
    with pytest.raises(Stuck, match="feed was started with"):
        deploy(*edits, ("[Dog(", "[Cat(")).answer().result()
    handle = deploy(*edits, ("Size", "Build")).engine().handle("run")
    parked(handle, "completed")
    assert (calls.count("groom"), calls.count("feed")) == (1, 1)


@pytest.mark.parametrize("undo", ["unship(it)", "unwind(it)"])
def test_undos_that_have_run_are_not_repeated_when_their_types_change(deploy, undo):
    unwind = "@flow\ndef unwind(it: Item) -> Node[None]:\n    return unship(it).then(unship(Item('x')))\n\n"
    edits = [
        ("@flow\ndef weighing", unwind + "@flow\ndef weighing"),
        ("lambda it: unship(it)", f"lambda it: {undo}"),
        ('= pack(order, Item("card"))', '= pack(order, Item("card")).undo(recall())'),
    ]
    broken = ('calls.append("recall")', "raise OSError")
    deploy(*edits, broken).start("planned_order")
    with pytest.raises(Stuck):
        deploy.answer(False).result()
    undone = calls.count("unship")
    handle = deploy(*edits, *EDITS["all"]).engine().handle("run")
    handle.resume()
    parked(handle, "failed")
    assert (undone > 0, calls.count("unship"), calls.count("recall")) == (True, undone, 1)


def test_a_schedules_queued_run_survives_edits(deploy):
    clock = ManualClock()
    engine = deploy().engine(clock=clock)
    engine.schedule("nightly", deploy.app.start("planned_order"), cron="0 0 * * *")
    clock.advance(86_400)
    eventually(lambda: engine.questions() and all(run.status == "suspended" for run in engine.runs()))
    engine = deploy(*EDITS["all"]).engine(clock=clock)
    engine.schedule("nightly", deploy.app.start("planned_order"), cron="0 0 * * *")
    engine.answer(engine.questions()[0].token, True)
    eventually(lambda: "stamp" in calls)
    assert sorted(calls) == sorted([*SHIPPED, "stamp"])


# Runs that 0.1.0 parked

UNPROVABLE = ("a default of a step", "a default of a model", "the words of a named question")


@both_ways
@pytest.mark.parametrize("edit", [name for name in HARMLESS if name not in UNPROVABLE])
def test_a_run_of_the_first_release_goes_on_and_repeats_nothing(deploy, program, edit):
    deploy.start_under_first_release(program)
    assert (deploy(HARMLESS[edit]).answer().result(), calls) == ("paid 100", [])


@pytest.mark.parametrize("edits", [NEW, VARYING], ids=["new", "varying"])
def test_a_loop_of_the_first_release_whose_callbacks_read_records_goes_on(deploy, edits):
    deploy.start_under_first_release("looping_order")
    handle = deploy(*edits, ("turns: int = 2", "turns: int = 2, quiet: bool = False")).answer(False)
    assert (handle.result(), calls) == ("rei", [])


@orders
@pytest.mark.parametrize("edits", [NEW, VARYING, CHANGED[1:3]], ids=["new", "varying", "recorded defaults"])
def test_a_run_of_the_first_release_survives_many_edits_at_once(deploy, program, edits):
    deploy.start_under_first_release(program)
    assert (finish_order(deploy, edits), calls) == (True, ["stamp", "stamp"])


@both_ways
@pytest.mark.parametrize("edit", UNPROVABLE[:2])
def test_the_first_release_did_not_say_what_was_a_default_so_somebody_must(deploy, program, edit):
    deploy.start_under_first_release(program)
    handle = parked(deploy(HARMLESS[edit], HARMLESS["a field of a result"]).answer(), "plan_changed")
    assert handle.adopt(keep=["quote"]).repeats == ()
    assert (handle.result(), calls) == ("paid 100", [])


@orders
def test_every_step_of_the_first_release_can_be_vouched_for(deploy, program):
    deploy.start_under_first_release(program)
    edits = [*NEW, *CHANGED[:-1]]
    handle = parked(deploy(*edits).answer(), "plan_changed")
    handle.adopt(keep=["pack", "ship", "weigh"])
    eventually(lambda: calls or handle.status() == "plan_changed")
    assert calls == ["stamp"], handle.poll()


# What a kept step stands for, and what adopting says

AHEAD = ("pass  # insert", 'await email(quoted, "A notice")')
REWORDED = ("Your quote", "Our offer")


def test_a_kept_step_is_not_given_to_a_call_that_was_inserted_ahead_of_it(deploy):
    deploy().start("coded")
    handle = parked(deploy(AHEAD, REWORDED).answer(), "plan_changed")
    handle.adopt(keep=["email"])
    with pytest.raises(Stuck, match=r"not clear which call.*A notice.*one of the edits at a time"):
        handle.result()
    assert sorted(calls) == FIRST


def test_a_kept_step_stays_with_its_call_through_later_edits(deploy):
    wait = ("return await pay(", "await wait_for('go')\n    return await pay(")
    subjects = ('calls.append("email")', "calls.append(subject)")
    deploy(wait, subjects).start("coded")
    handle = parked(deploy(wait, subjects, REWORDED).answer(), "plan_changed")
    handle.adopt(keep=["email"])
    parked(handle)
    engine = deploy(wait, subjects, REWORDED, AHEAD).engine()
    engine.signal("run", "go")
    parked(handle := engine.handle("run"), "plan_changed").adopt()
    with pytest.raises(Stuck, match=r"may repeat.*A notice"):
        handle.result()
    handle.adopt(repeat=["email"])
    assert handle.result() == "paid 100"
    assert sorted(calls) == ["A notice", "Your quote", "a", "b", "quote"]


def test_a_kept_step_with_new_work_straight_after_it_must_be_confirmed(deploy):
    deploy().start("coded")
    after = ("    if not await race", "    await audit()\n    if not await race")
    handle = parked(deploy(after, REWORDED).answer(), "plan_changed")
    handle.adopt(keep=["email"])
    with pytest.raises(Stuck, match=r"new audit.*Our offer.*again with the same `keep`"):
        handle.result()
    handle.adopt(keep=["email"])
    assert (handle.result(), sorted(calls)) == ("paid 100", sorted([*FIRST, "audit"]))


@both_ways
def test_adopting_says_first_what_it_would_repeat(deploy, program, caplog):
    deploy().start(program)
    handle = parked(deploy(("model=customer", "model=customer, effort=9")).answer(), "plan_changed")
    report = handle.adopt(dry_run=True)
    assert report.repeats[0].endswith("quote")
    assert handle.status() == "plan_changed"
    assert "repeats steps" not in caplog.text
    assert dict(handle.adopt(repeat=report.needs_consent)) == dict(report) | {"needs_consent": []}
    assert "repeats steps" in caplog.text


@pytest.mark.slow
def test_the_command_says_first_what_it_would_repeat(deploy, location, tmp_path):
    def adopt(*options):
        return command("flowkit", "adopt", tmp_path / "shop.py", "run", "--journal", location, *options)

    deploy().start("planned")
    deploy(REWORDED, ("from tests.support.running import calls", "calls = None"))
    dry, refused = json.loads(adopt("--dry-run", "--json").stdout), adopt()
    assert (dry["changed"], dry["repeats"][0], dry["needs_consent"]) == (False, "email", ["email"])
    assert (refused.returncode != 0, refused.stdout.startswith("would repeat: email")) == (True, True)
    assert adopt("--keep", "email").stdout.startswith("would repeat: nothing\nwould keep: email\n")


@pytest.mark.parametrize("program", PROGRAMS[:4])
@pytest.mark.slow
def test_check_finds_an_undo_that_has_been_removed(deploy, program, location, tmp_path):
    def check(*edits):
        deploy(*edits, ("from tests.support.running import calls", "calls = None"))
        return command("flowkit", "check", tmp_path / "shop.py", "--journal", location, "--replay")

    deploy().start(program)
    assert check(*EDITS["all"]).returncode == 0
    done = check((".undo(recall())", ""), (".undo(lambda it: unship(it))", ""))
    assert (done.returncode, "no longer has the undo" in done.stdout) == (1, True)
