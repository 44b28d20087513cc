"""Authority only narrows, whichever way a step is reached."""

from pathlib import Path

import pytest

from flowkit import Effects, Graph, IdentityConflict, Node, action, done, each, fail, flow, step, wait_for
from flowkit.errors import DeclarationError
from flowkit.testing import TestEngine
from flowkit.workspace import CapabilityDenied
from tests.support.running import calls, parked


def granting(models):
    return [f"model:call:{model}" for model in models]


def allowed():
    """Return which of four models the step that is running may call."""
    found = ""
    for model in "abcd":
        try:
            step().require("model:call", model)
            found += model
        except CapabilityDenied:
            pass
    return found


@action(capabilities=granting("abd"))
async def probe() -> str:
    calls.append(allowed())
    return calls[-1]


@action(capabilities=granting("abd"), transactional=True)
def transactional_probe() -> str:
    return allowed()


@action(capabilities=granting("abd"), pool="far")
def far_probe() -> str:
    return allowed()


@action(capabilities=["*"])
def in_code() -> str:
    return probe().run()


@flow(capabilities=["*"])
def wide() -> Node[str]:
    return probe()


made_outside = each([1], lambda _: wide())


@pytest.mark.parametrize(
    "reach",
    [
        probe,
        transactional_probe,
        far_probe,
        in_code,
        wide,
        wide.child,
        wide.to,
        lambda: each([1], lambda _: wide.child()).map(min),
        lambda: made_outside.map(min),
    ],
)
def test_a_step_has_only_what_the_engine_its_flows_and_its_action_all_grant(reach):
    with TestEngine(capabilities=granting("bcd")) as engine:
        assert engine.run(flow(lambda: reach(), name="narrow", capabilities=granting("abc"))()) == "b"


def test_a_detached_run_and_an_undo_keep_the_ceiling_under_which_they_were_planned(virtual):
    @flow(capabilities=granting("a"))
    def narrow() -> Node[str]:
        return wide.detached().undo(probe())

    with pytest.raises(ValueError, match="later"):
        virtual.run(flow(lambda: narrow().then(fail(ValueError("later"))), name="outer")())
    virtual.settle()
    assert calls == ["a", "a"]


def test_a_run_that_a_step_starts_has_no_more_authority_than_that_step(engine):
    @action(capabilities=granting("a"))
    async def starts() -> str:
        return await engine.arun(wide())

    assert engine.run(starts()) == "a"


def test_a_flow_does_not_narrow_a_step_whose_output_it_is_given(virtual):
    @flow(capabilities=[])
    def locked(given: str) -> Node[list[str]]:
        return done([given, probe().output])

    assert virtual.run(flow(lambda: locked(probe().output), name="outer")()) == ["abd", ""]


@flow
def later() -> Node[str]:
    return wait_for("go").then(wide.to())


@pytest.mark.parametrize(("admitted", "resumed"), [("ab", None), (None, "ab"), ("abc", "abd")])
def test_a_resumed_run_has_what_both_its_first_and_its_present_engine_grant(open_engine, admitted, resumed):
    first = open_engine(capabilities=admitted and granting(admitted))
    parked(first.start(later(), id="run"))
    first.close()
    second = open_engine(flows=[later], capabilities=resumed and granting(resumed))
    second.signal("run", "go")
    assert second.handle("run").result() == "ab"


def test_a_run_is_joined_only_by_a_caller_whose_ceiling_covers_its_own(open_engine):
    assert open_engine(capabilities=granting("ab")).run(wide(), id="run") == "ab"
    assert open_engine(capabilities=["model:call:**"]).run(wide(), id="run") == "ab"
    with pytest.raises(IdentityConflict) as raised:
        open_engine(capabilities=granting("a")).run(wide(), id="run")
    assert (raised.value.field, raised.value.status) == ("capabilities", "completed")


def test_asking_for_more_than_the_caller_holds_is_only_advice(virtual):
    narrow = flow(lambda: probe(), name="narrow", capabilities=granting("a"))
    assert [found.code for found in Graph.build(narrow()).diagnostics] == ["capability_outside_grant"] * 2
    assert virtual.run(narrow()) == "a"


def test_a_mistyped_capability_of_the_engine_is_refused():
    with pytest.raises(DeclarationError, match="operations of fs"):
        TestEngine(capabilities=["fs:wrte:**"])


@pytest.mark.parametrize("reach", ["step", "code", "inline", "child", "handoff"])
def test_a_hermetic_envelope_holds_the_file_service_beneath_it(tmp_path, reach):
    @action
    def write(path: str) -> str:
        try:
            step().fs.write_text(path, "text")
        except CapabilityDenied:
            return "denied"
        return "written"

    @action
    async def code(path: str) -> str:
        return await write(path)

    @flow
    def inner(path: str) -> Node[str]:
        return write(path)

    @flow(effects=Effects(writes=["dist/**"]))
    def build(path: str) -> Node[str]:
        return {"step": write, "code": code, "inline": inner, "child": inner.child, "handoff": inner.to}[
            reach
        ](path)

    with TestEngine(workspace=tmp_path) as engine:
        assert [engine.run(build(path)) for path in ("dist/a", "src/a")] == ["written", "denied"]
    assert not Path(tmp_path, "src").exists()


def test_a_hermetic_envelope_holds_an_undo_and_leaves_other_capabilities_alone(tmp_path):
    @action
    def tidy() -> None:
        with pytest.raises(CapabilityDenied):
            step().fs.write_text("src/a", "text")
        step().fs.write_text("dist/a", allowed())

    @flow(effects=Effects(writes=["dist/a"]))
    def build() -> Node[None]:
        return probe().undo(tidy()).then(fail(ValueError("later")))

    with TestEngine(workspace=tmp_path) as engine, pytest.raises(ValueError, match="later"):
        engine.run(build())
    assert (tmp_path / "dist/a").read_text() == "abcd"
