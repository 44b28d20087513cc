import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowkit.authority.capabilities import Ceiling, pattern_fault
from flowkit.authority.effects import Effects

patterns = st.builds(
    "{}:{}".format,
    st.sampled_from(["*", "fs:*", "fs:read", "net:get"]),
    st.sampled_from(["**", "*", "a/**", "a/*", "a/b", "a/../b", "../b", "b?", "/**", "/a/**"]),
)
groups = st.lists(patterns, max_size=3)
ceilings = st.lists(groups, max_size=3).map(Ceiling)
requests = st.tuples(
    st.sampled_from(["fs:read", "fs:write", "net:get"]), st.sampled_from(["a/b", "a/c/d", "bc", "z", "/a/b"])
)


def test_omitting_capabilities_inherits_and_an_empty_list_denies():
    host = Ceiling().narrow(["fs:read:**"])
    assert host.narrow(None).allows("fs:read", "a")
    assert not host.narrow([]).allows("fs:read", "a")
    assert not host.narrow(["*"]).allows("fs:write", "a")


def test_dots_do_not_climb_out_of_a_grant():
    assert not Ceiling().narrow(["fs:write:/w/**"]).allows("fs:write", "/w/../etc/passwd")


@pytest.mark.slow
@given(ceilings, groups)
def test_narrowing_again_changes_nothing(ceiling, group):
    narrowed = ceiling.narrow(group)
    assert {narrowed, narrowed.narrow(group[::-1] * 2), narrowed.intersect(ceiling)} == {narrowed}
    assert ceiling.covers(narrowed)


@given(ceilings, ceilings, requests)
def test_intersection_and_coverage_agree_with_matching(one, other, asked):
    assert one.intersect(other).allows(*asked) == (one.allows(*asked) and other.allows(*asked))
    assert not (one.covers(other) and other.allows(*asked) and not one.allows(*asked))


def test_a_star_covers_an_unrestricted_ceiling_and_nothing_less_does():
    assert Ceiling().narrow(["*"]).covers(Ceiling())
    assert not Ceiling().narrow(["fs:*:**"]).covers(Ceiling())


def test_outside_lists_what_any_group_lacks():
    ceiling = Ceiling().narrow(["fs:*:**"]).narrow(["fs:read:src/**", "net:get:**"])
    assert ceiling.outside(["fs:read:src/a", "fs:write:src/a", "net:get:x"]) == [
        "fs:write:src/a",
        "net:get:x",
    ]


def test_a_pattern_of_many_stars_is_answered():
    assert not Ceiling().narrow(["proc:spawn:" + "a*" * 200 + "b"]).allows("proc:spawn", "a" * 4096)


@pytest.mark.parametrize(
    ("text", "hint"), [("fs:read", "fs:read:**"), ("fs:delete:a", "read, write"), ("db:*:a", "start with")]
)
def test_a_mistyped_pattern_is_explained(text, hint):
    assert hint in pattern_fault(text)


def test_effects_are_equal_in_any_order_and_refuse_a_bare_string():
    assert len({Effects(reads=["b", "a", "b"]), Effects(reads=("a", "b"))}) == 1
    with pytest.raises(TypeError, match="writes must be a list"):
        Effects(writes="dist/**")
