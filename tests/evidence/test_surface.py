import pytest

from tests.evidence.surface import current, losses, pinned


def test_no_public_name_argument_command_flag_or_route_has_gone():
    assert list(losses(pinned(), current())) == []


def test_the_snapshot_holds_each_kind_of_thing():
    names = pinned()
    assert names["flowkit.Engine.run()"] == ["1.node", "id=", "deadline="]
    assert "tier=" in names["flowkit.action()"]
    assert "1.id" in names["square.Activity"]
    assert "--reply" in names["$ square express"]
    assert "POST" in names["console /TOKEN/answer"]


@pytest.mark.parametrize(
    ("now", "lost"),
    [
        ({"f()": ["1.a=", "2.b=", "c="], "g()": []}, []),
        ({}, ["f() is gone"]),
        ({"f()": ["1.a"]}, ["f() has lost b="]),
        ({"f()": ["1.a", "b"]}, ["f() has lost b="]),
        ({"f()": ["a", "b="]}, ["f() has lost 1.a"]),
        ({"f()": ["1.a", "b=", "c"]}, ["f() now needs c"]),
    ],
)
def test_only_a_change_that_breaks_a_caller_is_a_loss(now, lost):
    assert list(losses({"f()": ["1.a", "b="]}, now)) == lost
