import pytest

from flowkit.values.canonical import Uncanonical, canonical_json


def test_keys_sort_by_utf16_and_numbers_have_one_spelling():
    value = {"\uff5e": [1.0, -0.0, 1e21], "😀": None}
    assert canonical_json(value).decode() == '{"😀":null,"\uff5e":[1,0,1e+21]}'


@pytest.mark.parametrize("bad", [float("nan"), "\ud800", 2**53, b"", {1: 2}, {"\ud800": 1}, {3}])
def test_a_refusal_names_the_path(bad):
    shared = [1]
    with pytest.raises(Uncanonical) as raised:
        canonical_json({"a": [shared, shared], "items": [0, bad]})
    assert raised.value.path == "$.items[1]"


def test_cycles_and_great_depth_are_refused():
    loop, deep = [], []
    loop.append(loop)
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(Uncanonical, match="contains itself"):
        canonical_json(loop)
    with pytest.raises(Uncanonical, match="too deeply"):
        canonical_json(deep)
