"""A relative pattern grants only what is inside the workspace."""

import asyncio

import pytest

from flowkit import Ceiling, Effects, Graph, IdentityConflict, Node, action, flow, step, wait_for
from flowkit.testing import TestEngine
from flowkit.workspace import CapabilityDenied
from flowkit.workspace.services import Services
from tests.support.running import parked


@pytest.fixture
def root(tmp_path):
    root = tmp_path.resolve() / "site"
    (root / "notes").mkdir(parents=True)
    (root / "notes/a.md").write_text("inside")
    (root.parent / "private.md").write_text("outside")
    (root / "notes/link.md").symlink_to("../../private.md")
    (root / "up").symlink_to("..")
    return root


def ceiling(*patterns):
    return Ceiling().narrow(patterns)


@action
def read(path: str) -> str:
    try:
        return step().fs.read_text(path)
    except CapabilityDenied:
        return "denied"


@pytest.mark.parametrize(
    "pattern", ["fs:read:**/*.md", "fs:*:**", "fs:*:*", "fs:*:?*", "*:*", "*:**.md", "fs:read:*.md"]
)
def test_a_relative_pattern_grants_nothing_outside(root, pattern):
    services = Services(root, ceiling(pattern))
    assert services.fs.read_text("notes/a.md") == services.fs.read_text(root / "notes/a.md") == "inside"
    services.require("fs:read", str(root / "notes/a.md"))
    for path in ("../private.md", str(root.parent / "private.md"), "notes/link.md", "up/private.md"):
        for attempt in (
            services.fs.read_text,
            lambda path: asyncio.run(services.fs.aread_text(path)),
            lambda path: services.fs.write_text(path, "changed"),
            lambda path: services.require("fs:read", path),
        ):
            with pytest.raises(CapabilityDenied):
                attempt(path)
    assert (root.parent / "private.md").read_text() == "outside"


@pytest.mark.parametrize("pattern", ["*", "*:**", "fs:read:/**", "fs:*:/**/*.md"])
def test_the_whole_disk_can_be_granted(root, pattern):
    fs = Services(root, ceiling(pattern)).fs
    assert [fs.read_text("notes/a.md"), fs.read_text("../private.md")] == ["inside", "outside"]


def test_a_refusal_outside_names_a_pattern_that_would_grant_it(root):
    with pytest.raises(CapabilityDenied, match="starts with /") as raised:
        Services(root, ceiling("fs:read:**")).fs.read_text("../private.md")
    assert Services(root, ceiling(raised.value.capability)).fs.read_text("../private.md") == "outside"


@pytest.mark.parametrize("cwd", ["..", "up", "/"])
def test_a_program_starts_outside_only_under_a_whole_path(root, cwd):
    spawn = Services(root, ceiling("proc:spawn:pwd", "fs:read:**")).spawn
    for run in (spawn.run, lambda *argv, **options: asyncio.run(spawn.arun(*argv, **options))):
        with pytest.raises(CapabilityDenied, match="fs:read"):
            run(["pwd"], cwd=cwd)
    assert Services(root, ceiling("proc:spawn:pwd", "fs:read:/**")).spawn.run(["pwd"], cwd=cwd).exit_code == 0


def test_a_working_copy_is_made_outside_only_under_a_whole_path(root):
    with pytest.raises(CapabilityDenied, match="jj:workspace-add:/"):
        Services(root, ceiling("jj:*:**", "fs:*:/**")).jj.workspace_add("lane", "../lane")


@pytest.mark.parametrize("reach", ["step", "child", "handoff"])
@pytest.mark.parametrize(("entry", "outside"), [("**", "denied"), ("*", "denied"), ("/**", "outside")])
def test_an_envelope_reaches_outside_only_by_a_whole_path(root, reach, entry, outside):
    @flow
    def inner(path: str) -> Node[str]:
        return read(path)

    @flow(effects=Effects(reads=[entry]))
    def outer(path: str) -> Node[str]:
        return {"step": read, "child": inner.child, "handoff": inner.to}[reach](path)

    with TestEngine(workspace=root) as engine:
        assert [engine.run(outer(path)) for path in ("notes/a.md", "../private.md")] == ["inside", outside]


def test_an_envelope_of_stars_still_covers_the_workspace_itself(root):
    assert Services(root, Ceiling(), Effects(reads=["**"])).fs.listdir() == ["notes", "up"]


def test_a_child_may_add_a_working_copy_where_its_envelope_writes(root):
    @action
    def ask() -> None:
        step().require("jj:workspace-add", "../lane")

    inner = flow(lambda: ask(), name="inner")
    outer = flow(lambda: inner.child(), name="outer", effects=Effects(writes=[f"{root.parent}/**"]))
    with TestEngine(workspace=root) as engine:
        assert engine.run(outer()) is None


def test_a_declaration_cannot_leave_a_relative_envelope_by_a_whole_path():
    inner = flow(lambda: read("/etc/hosts"), name="inner", effects=Effects(reads=["/etc/**"]))

    def diagnostics(*reads):
        outer = flow(lambda: inner(), name="outer", effects=Effects(reads=reads))
        return [found.code for found in Graph.build(outer()).diagnostics]

    assert diagnostics("**") == ["effect_outside_envelope"]
    assert diagnostics("**", "/**") == []


def test_a_ceiling_tells_the_workspace_from_the_disk():
    workspace, disk = ceiling("fs:*:**"), ceiling("fs:*:/**")
    assert [workspace.allows("fs:read", path) for path in ("a", "/a")] == [True, False]
    assert [disk.allows("fs:read", path) for path in ("a", "/a")] == [True, True]
    assert disk.covers(workspace)
    assert ceiling("*").covers(disk)
    assert not workspace.covers(disk)
    assert not workspace.covers(ceiling("fs:read:/data/**"))
    assert not ceiling("*:/**").covers(ceiling("*"))
    assert workspace.outside(["fs:read:src/**", "fs:read:/**"]) == ["fs:read:/**"]
    assert disk.outside(["fs:read:src/**", "fs:read:**"]) == []


def test_a_resource_that_is_no_path_may_start_with_a_slash():
    assert ceiling("proc:spawn:*").allows("proc:spawn", "/bin/ls")
    assert not ceiling("proc:spawn:/**").allows("proc:spawn", "ls")


def test_a_star_keeps_the_spelling_that_journals_and_keys_hold():
    assert ceiling("*").groups == (("*:**",),)


@flow
def later() -> Node[str]:
    return wait_for("go").then(read("notes/a.md"))


@pytest.mark.parametrize(
    ("admitted", "resumed"), [("fs:*:**", "fs:*:**"), ("fs:*:**", "fs:*:/**"), ("*", "*")]
)
def test_a_parked_run_is_asked_for_again_under_the_same_or_a_wider_pattern(
    open_engine, root, admitted, resumed
):
    first = open_engine(capabilities=[admitted], workspace=root)
    parked(first.start(later(), id="run"))
    first.close()
    second = open_engine(flows=[later], capabilities=[resumed], workspace=root)
    second.signal("run", "go")
    assert second.run(later(), id="run") == "inside"


def test_a_caller_held_to_the_workspace_cannot_join_a_run_that_had_the_disk(open_engine, root):
    assert (
        open_engine(capabilities=["fs:*:/**"], workspace=root).run(read("../private.md"), id="run")
        == "outside"
    )
    with pytest.raises(IdentityConflict, match="capabilities"):
        open_engine(capabilities=["fs:*:**"], workspace=root).run(read("../private.md"), id="run")
