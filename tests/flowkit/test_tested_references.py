"""`is`, `isinstance` and `match` on a reference are refused at their line, and right programs are not."""

import collections.abc
import contextlib
import enum
import functools
import importlib
import inspect
import linecache
import pprint
import sys
import typing
from dataclasses import dataclass
from types import NoneType, SimpleNamespace

import pydantic
import pytest

import flowkit
from flowkit import Action, Flow, Graph, Node, PlanError, action, compute, done, each, flow, gather, race
from flowkit.definition.references import refuses_tests
from tests.support.running import calls, note

MISSING = object()


class Colour(enum.Enum):
    RED = "red"


class Unset(enum.Enum):
    UNSET = "unset"


@dataclass
class User:
    name: str
    email: str | None = None


class Model(pydantic.BaseModel):
    name: str


@action
async def find() -> str | None:
    calls.append("find")
    return None


@action
async def load() -> User:
    return User("ann")


@action
async def paint() -> Colour:
    return Colour.RED


def is_missing(value):
    return value is None  # refused in is_missing


def same(value):
    return value


def planned(function):
    """A decorator that puts a function off until its arguments have values."""
    return functools.wraps(function)(lambda *arguments: compute(function, *arguments))


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **named):
        return function(*arguments, **named)

    return wrapper


class Rules:
    def plan(self, value):
        return done(is_missing(value))


@functools.singledispatch
def to_node(value):
    return done(value)


to_node.register(Node, same)

WRONG, RIGHT = [], []


def wrong(body):
    """Collect a flow's body that must be refused at the line that says so."""
    WRONG.append(pytest.param(body, id=body.__name__))
    return body


def right(body):
    RIGHT.append(pytest.param(body, id=body.__name__))
    return body


def look_up():
    return find().output


def look_up_both():
    return "a", look_up()


def look_up_if(is_wanted, step=find):
    if is_wanted:
        return step().output
    return None


WRONG_EXPRESSIONS = [
    lambda: done(find().output is None),
    lambda: done(None is not find().output),
    lambda: done(note("x").output is None),
    lambda: done(find().output is True),
    lambda: done(paint().output is Colour.RED),
    lambda: done(find().output is find().output),
    lambda: done(load().output.email is None),
    lambda: done(gather(a=find()).output["a"] is None),
    lambda: done((user := find().output) is None or user),
    lambda: done(any(node.output is None for node in [find(), find()])),
    lambda: done([x for x in (find().output, "a") if x is not None]),
    lambda: done([x is None for _, x in enumerate([find().output])]),
    lambda: done([x is None for _, x in zip("a", [find().output], strict=True)]),
    lambda: done([find().output for _ in "ab"][0] is None),  # noqa: RUF015
    lambda: done({"a": find().output, "b": 1}["a"] is None),
    lambda: done({name: find().output for name in "ab"}["a"] is None),
    lambda: done(User("a", find().output).email is None),
    lambda: done(SimpleNamespace(user=find().output).user is None),
    lambda: done(look_up() is None),
    lambda: done(look_up_both()[1] is None),
    lambda: done(look_up_if(True) is None),
    lambda: done(type(find().output) is str),
    lambda: done(type(find().output) == str),  # noqa: E721
    lambda: done(type(find().output) in (str, NoneType)),
    lambda: done(type(find().output).__name__ == "str"),
    lambda: done(issubclass(type(find().output), str)),
    lambda: done(find().output.__class__ is str),
    lambda: done(isinstance(find().output, str)),
    lambda: done(isinstance(find().output, str | None)),
    lambda: done(isinstance(find().output, (Node, str))),
    lambda: done(isinstance(find().output, type(None))),
    lambda: done(isinstance(find().output, collections.abc.Sequence)),
    lambda: done(isinstance(find().output, typing.Sequence)),
    lambda: done(isinstance(find().output, typing.Optional[str])),  # noqa: UP045
    lambda: done(isinstance(find().output, typing.SupportsAbs)),
    lambda: done(isinstance(load().output, User)),
    lambda: done(isinstance(load().output, Model)),
    lambda: find().then(lambda user: done(user is None)),
    lambda: each(["a"], lambda item: done(item is None)),
    lambda: find().branch(bool, then=done(), otherwise=lambda user: done(user is None)),
    lambda: find().catch(KeyError, lambda error: done(error.args[0] is None)),
    lambda: find().catch(Exception, lambda error: done(isinstance(error, KeyError))),
    lambda: find().undo(lambda user: note("a" if user is None else "b")),
    lambda: find().then(functools.partial(lambda _, user: done(user is None), 1)),
    lambda: find().then(lambda user: note("x").then(lambda _: done(user is None))),
    lambda: flow(lambda user: done(user is None), name="inner")(find().output),
    lambda: flow(lambda *, user: done(user is None), name="inner")(user=find().output),
    lambda: flow(lambda users: done(users[1] is None), name="inner")(["a", find().output]),
    lambda: flow(lambda user: done(user.email is None), name="inner")(User("a", find().output)),
    lambda: flow(lambda user=None: done(user is None), name="inner")(find().output),
    lambda: flow(lambda user: done(user is None), name="inner")(load().catch(KeyError, done()).output),
    lambda: flow(lambda user: done(user.email is None), name="inner")(load().output),
    lambda: flow(logged(lambda user: done(user is None)), name="inner")(find().output),
]

WRONG_IN_A_HELPER = [
    lambda: done(is_missing(find().output)),
    lambda: done(is_missing(value=load().output.email)),
    lambda: find().then(Rules().plan),
]
planned_is_missing = planned(is_missing)


@wrong
def after_assignments():
    first: str | None = find().output
    second, third = "a", first
    fourth = third
    return done([second, fourth is None])  # refused


@wrong
def over_several_lines():
    user = (
        find()
        .priority(1)
        .output
    )  # fmt: skip
    return done(user is None)  # refused


@wrong
def out_of_a_list_that_was_filled():
    users = []
    for _ in range(2):
        users.append(find().output)
    return done(users[0] is None)  # refused


@wrong
def in_a_loop_over_a_comprehension():
    users = [find().output for _ in range(2)]
    for user in users:
        if user is None:  # refused
            return done()
    return done(users)


@wrong
def before_it_is_replaced():
    user = find().output
    if user is None:  # refused
        user = "nobody"
    return done(user)


@wrong
def in_a_helper_that_calls_itself():
    def emails(user, depth):
        lacks = user.email is None  # refused
        return [lacks, *emails(user, depth - 1)] if depth else []

    return done(emails(load().output, 2))


@wrong
def in_a_local_helper():
    def check(value):
        return value is None  # refused

    return done(check(find().output))


@wrong
def after_a_try():
    try:
        user = find().output
    except KeyError:
        return done()
    return done(user is None)  # refused


@wrong
def after_it_is_put_in_a_dict():
    found = {}
    found["user"] = look_up()
    return done(found["user"] is None)  # refused


@wrong
def among_the_values_of_a_dict():
    found = {name: find().output for name in "ab"}
    return done([name for name, user in found.items() if user is None])  # refused


@wrong
def by_way_of_its_class():
    kind = type(find().output)
    return done(kind is str)  # refused


@wrong
def matched_with_none():
    match find().output:
        case None:  # refused
            return done("nobody")
    return done("somebody")


@wrong
def matched_with_a_class():
    match load().output:
        case User(name=name):  # refused
            return done(name)
    return done()


@wrong
def matched_with_a_sequence():
    match gather(find(), find()).output:
        case [first, _]:  # refused
            return done(first)
    return done()


@wrong
def matched_with_a_mapping():
    match gather(a=find()).output:
        case {"a": first}:  # refused
            return done(first)
    return done()


@wrong
def matched_within_a_tuple():
    match "a", find().output:
        case ("b", _):
            return done()
        case (_, True | None):  # refused
            return done()
    return done()


@wrong
def in_the_guard_of_a_case():
    match "a":
        case "a" if find().output is None:  # refused
            return done()
    return done()


RIGHT_EXPRESSIONS = [
    lambda: done(SimpleNamespace(output=None).output is None),
    lambda: done([x.output is None for x in [SimpleNamespace(output=1)]]),
    lambda: done(1) if (node := find()) is None else node,
    lambda: find().map(lambda user: user is None),
    lambda: find().map(is_missing),
    lambda: find().branch(lambda user: isinstance(user, str), then=done(), otherwise=done()),
    lambda: find().then(lambda user: done(user).map(lambda user: user is None)),
    lambda: find().then(lambda user: done([user, [user is None for user in (1, None)]])),
    lambda: compute(is_missing, find().output),
    lambda: planned_is_missing(find().output),
    lambda: done(look_up_if(True, load) is None),
    lambda: done(look_up_both()[0] is None),
    lambda: done(list(map(look_up_if, [True])) is None),
    lambda: done([key is None for key in {name: find().output for name in "ab"}]),
    lambda: done([find().output] is None),  # noqa: F632
    lambda: done([find().output, None][1] is None),
    lambda: done({"a": find().output, "b": None}["b"] is None),
    lambda: done([key is None for key in {"a": find().output}]),
    lambda: done([v is None for k, v in {"a": find().output, "b": None}.items() if k != "a"]),
    lambda: flow(lambda d: done([d[key] is None for key in "b"]), name="inner")({"a": find().output, "b": 1}),
    lambda: done(User(find().output).email is None),
    lambda: done([same(find().output), same(None) is None]),
    lambda: done(find().output is MISSING),
    lambda: done(isinstance(find().output, Node)),
    lambda: done(isinstance(find().output, flowkit.Node)),
    lambda: done(isinstance(find().output, Node | Flow | Action)),
    lambda: done(isinstance(find().output, collections.abc.Awaitable)),
    lambda: done(isinstance([find().output], list)),
    lambda: done(type(find().output) is Node),
    lambda: done(type([find().output for _ in "ab"][1:]) is list),
    lambda: done(type([find().output]) is list),
    lambda: done(inspect.isawaitable(find().output)),
    lambda: done(len(pprint.pformat([find().output]))),
    lambda: to_node(find().output),
    lambda: find().then(to_node),
    lambda: flow(lambda user, limit: done([user, limit is None]), name="inner")(find().output, None),
    lambda: flow(lambda users: done([users is None, users[0] is None]), name="inner")([1, find().output]),
    lambda: flow(lambda user=None: done(user is None), name="inner")(note("x").output),
    lambda: flow(lambda user: done(user is None), name="inner")(note("x").output),
    lambda: flow(lambda user: done(user is None), name="inner")(note("a").then(load()).priority(1).output),
    lambda: flow(lambda user: done(user is None), name="inner")(race(load(), find().map(str)).output),
    lambda: flow(lambda user: done(user is None), name="inner")(gather(find(), find()).output),
    lambda: flow(lambda user, strict: done(strict and user is None), name="inner")(find().output, False),
    lambda: done(is_missing(load().output.name)),
    lambda: load().then(Rules().plan),
]


@right
def a_default_that_is_planned(limit: str | None = None):
    if limit is None:
        limit = find().output
    return done(limit)


@right
def a_name_that_is_used_again():
    user = find().output
    first = done(user)
    user = None
    return first.then(done(user is None))


@right
def a_name_that_is_replaced_before_a_function_reads_it():
    user = find().output

    def check():
        return user is None

    user = None
    return done(check())


@right
def a_name_that_a_function_replaces():
    user = find().output

    def reset():
        nonlocal user
        user = None

    reset()
    return done(user is None)


@right
def a_list_whose_items_move():
    users = ["a", find().output, None]
    del users[0]
    return done(users[1] is None)


@right
def a_name_that_every_arm_replaces():
    user = find().output
    if calls:  # noqa: SIM108
        user = "a"
    else:
        user = None
    return done(user is None)


@right
def an_arm_that_has_returned(user: str | None = None):
    if not calls:
        user = find().output
        return done(user)
    return done(user is None)


@right
def an_item_that_is_replaced():
    users = {"a": find().output, "b": find().output}
    users["a"] = None
    users.pop("b")
    return done([user is None for user in users.values()])


@right
def a_plain_item_beside_planned_ones():
    users = {"plain": None}
    for name in "ab":
        users[name] = find().output
    return done([users, users["plain"] is None])


@right
def whether_there_is_a_step_before():
    previous = None
    for make in (
        lambda: note("a"),
        lambda: note("a").then(note("b")).priority(1),
        lambda: race(note("a"), note("b")).catch(KeyError, done("c")),
        lambda: note("a").map(str),
        lambda: gather(find(), find()),
        load,
    ):
        previous = make().output if previous is None else done(previous).then(make()).output
    return done(previous)


@right
def whether_a_loop_has_planned_anything():
    previous = None
    for _ in range(2):
        if previous is None:
            previous = find().output
    return done() if previous is None else done(previous)


@right
def a_helper_that_has_dealt_with_the_reference():
    def use(user, is_planned):
        if is_planned:
            return done(user)
        return done(user is None)

    return use(find().output, True)


@right
def whether_there_is_a_field_to_pass():
    def greet(name=None):
        return note("stranger" if name is None else name)

    return greet(load().output.name)


@right
def whether_a_step_is_planned_already():
    steps = {}
    for name in "aba":
        if steps.get(name) is None:
            steps[name] = note(name).output
    return done(steps)


@right
def whether_an_argument_was_given():
    def use(user=Unset.UNSET):
        return done("nobody" if user is Unset.UNSET else user)

    return use(find().output)


@right
def whether_two_references_are_one():
    users = [find().output for _ in range(3)]
    return done([[other for other in users if other is not user] for user in users])


@right
def a_test_that_only_the_plain_value_reaches(remote: bool = True):
    user = find().output if remote else None
    if remote:
        return done(user)
    return done(user is None)


@right
def a_helper_that_is_told_not_to_test():
    def use(user, mode):
        return done() if mode == "plain" and user is None else done(user)

    return use(find().output, "planned")


@right
def a_helper_for_nodes_and_values():
    def as_node(given):
        return given if isinstance(given, Node) else done(given)

    node = as_node(find().output)
    return done() if node is None else node


@right
def a_match_for_nodes_and_values():
    match find().output:
        case Node() as node:
            return done(node is None)
        case value:
            return done(value)


@right
def a_match_on_what_is_beside_it():
    match None, find().output:
        case (None, user):
            return done(user)
    return done()


@right
def a_walk_without_end():
    part = load().output
    for _ in range(2):
        part = [part][0]
        part = [part]
    return done(part)


def line_marked(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if "# refused" in line)


def assert_refused(engine, body, line):
    for _ in range(2):  # The second time, the source has been read already.
        with pytest.raises(PlanError, match=r"node\.branch\(lambda value: ") as raised:
            engine.run(flow(body, name="mistaken")())
        assert (raised.value.code, raised.value.site) == ("planned_value_computed", f"{__file__}:{line}")
    assert (calls, engine.runs()) == ([], [])


def source_of(body):
    return linecache.getline(__file__, body.__code__.co_firstlineno).strip()


@pytest.mark.parametrize("body", WRONG_EXPRESSIONS, ids=source_of)
@pytest.mark.slow
def test_a_test_of_a_reference_is_refused(virtual, body):
    assert_refused(virtual, body, body.__code__.co_firstlineno)


@pytest.mark.parametrize("body", WRONG)
def test_a_reference_is_followed_to_its_test(virtual, body):
    assert_refused(virtual, body, line_marked(body))


@pytest.mark.parametrize("body", WRONG_IN_A_HELPER, ids=source_of)
def test_a_reference_is_followed_into_a_helper(virtual, body):
    assert_refused(virtual, body, line_marked(is_missing))


@pytest.mark.parametrize("body", [*(pytest.param(b, id=source_of(b)) for b in RIGHT_EXPRESSIONS), *RIGHT])
@pytest.mark.slow
def test_a_right_program_is_planned(body):
    for _ in range(2):
        Graph.build(flow(body, name="right")())


def test_the_fix_that_is_named_takes_the_right_arm(virtual):
    with pytest.raises(PlanError, match=r"`node\.branch\(lambda value: value is None, then="):
        Graph.build(flow(lambda: done(find().output is None), name="mistaken")())

    @flow
    def greet() -> Node[str]:
        return find().branch(lambda value: value is None, then=done("nobody"), otherwise=done("somebody"))

    assert virtual.run(greet()) == "nobody"


def test_one_flow_may_test_a_plain_argument_and_not_a_planned_one(virtual):
    @flow
    def describe(user: str | None) -> Node[str]:
        return done("nobody" if user is None else "somebody")

    assert virtual.run(describe(None)) == "nobody"
    with pytest.raises(PlanError, match="tested with `is`"):
        virtual.run(flow(lambda: describe(find().output), name="inline")())
    assert virtual.run(flow(lambda: describe.child(find().output), name="child")()) == "nobody"


def test_one_place_is_judged_by_the_type_of_each_node_that_it_reads():
    def use(node):
        previous = None
        previous = node.output
        return done(previous is None)

    use(note("x"))
    with pytest.raises(PlanError):
        use(find())


def test_functions_that_share_a_wrapper_are_told_apart():
    Graph.build(flow(logged(lambda user: done(user)), name="right")(find().output))
    with pytest.raises(PlanError):
        Graph.build(flow(logged(lambda user: done(user is None)), name="mistaken")(find().output))


@contextlib.contextmanager
def nothing_refused():
    token = refuses_tests.set(False)
    try:
        yield
    finally:
        refuses_tests.reset(token)


@pytest.mark.parametrize(
    "body", [*(pytest.param(b, id=source_of(b)) for b in WRONG_EXPRESSIONS + WRONG_IN_A_HELPER), *WRONG]
)
@pytest.mark.slow
def test_nothing_is_refused_while_the_switch_is_off(body):
    for _ in range(2):  # Neither setting leaves a verdict behind for the other.
        with nothing_refused():
            Graph.build(flow(body, name="earlier")())
        with pytest.raises(PlanError):
            Graph.build(flow(body, name="mistaken")())


def test_with_the_switch_off_a_test_has_the_answer_that_it_had_before():
    with nothing_refused():
        assert (find().output is None, isinstance(find().output, str)) == (False, False)


def test_plain_code_may_test_a_result_and_not_a_reference(virtual):
    @action
    async def awaits() -> bool:
        return await find() is None

    @action
    async def forgets() -> bool:
        node = find()
        await node
        return node.output is None  # refused

    assert virtual.run(awaits()) is True
    with pytest.raises(PlanError, match=f"{__file__}:{line_marked(forgets.fn)}: .*`is`"):
        virtual.run(forgets())


def test_with_no_source_only_the_class_is_guarded():
    names = {"find": find, "Node": Node}
    assert eval("find().output is None", names) is False
    assert eval("isinstance(find().output, Node)", names) is False
    with pytest.raises(PlanError):
        eval("isinstance(find().output, str)", names)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Import a module from a folder of installed packages."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def install(name, source):
        (folder / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    before = set(sys.modules)
    yield install
    for name in set(sys.modules) - before:
        if name.startswith("installed_"):
            del sys.modules[name]


LOOKS = """\
def by_class(x): return isinstance(x, str)
def by_identity(x): return x is None
def by_output(node): return node.output is None
"""
DECLARES = "import flowkit\n@flowkit.action\ndef own() -> None: ...\n"


@pytest.mark.parametrize(
    ("name", "source"),
    [("installed_library", LOOKS), ("installed_maker", f"__flowkit_library__ = True\n{LOOKS}{DECLARES}")],
)
def test_a_library_may_look_at_a_reference(install, name, source):
    library = install(name, source)
    assert (library.by_class(find().output), library.by_identity(find().output)) == (False, False)
    assert library.by_output(find()) is False


def test_a_flow_is_checked_beneath_a_decorator_from_a_library(install):
    source = "import functools\ndef traced(f): return functools.wraps(f)(lambda *given: f(*given))\n"
    traced = install("installed_tracer", source).traced
    Graph.build(flow(traced(lambda user: done(user)), name="right")(find().output))
    with pytest.raises(PlanError, match="`is`"):
        Graph.build(flow(traced(lambda user: done(user is None)), name="mistaken")(find().output))


def test_an_author_whose_package_is_installed_is_refused_too(install):
    package = install("installed_app", LOOKS + DECLARES)
    with pytest.raises(PlanError, match=r"installed_app\.py:1: "):
        package.by_class(find().output)
    with pytest.raises(PlanError, match=r"installed_app\.py:2: "):
        find().then(package.by_identity)


def test_the_source_is_taken_as_it_was_at_import(install, tmp_path):
    source = "import flowkit\n@flowkit.flow\ndef use(x):\n    return flowkit.done({})\n"
    package = install("installed_old", source.format("x"))
    (tmp_path / "site-packages/installed_old.py").write_text(source.format("x is None"))
    Graph.build(package.use(find().output))


def test_the_top_level_of_a_script_is_checked(install):
    with pytest.raises(PlanError, match=r"installed_script\.py:5: "):
        install("installed_script", f"{DECLARES}user = own().output\nprint(user is None)\n")
