import pytest

from flowkit.values.answers import answer_fault, request_fault, size_fault, summarize_rejections


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"kind": "pick"}, "kind"),
        ({"kind": "select", "options": []}, "options"),
        ({"kind": "select", "options": ["a", 1]}, "options[1]"),
        ({"prompt": "x" * 65_535}, "prompt"),
        ({"name": "\ud800"}, "name"),
        ({"max_attempts": 1001}, "max_attempts"),
        ({"timeout_ms": -1}, "timeout"),
        ({"schema": {}}, "schema"),
        ({"kind": "json", "schema": {"items": {"pattern": "a"}}}, "schema.items.pattern"),
    ],
)
def test_a_question_that_cannot_be_asked_names_its_field(options, field):
    assert request_fault(**{"kind": "ask", "prompt": "Why?", **options}).startswith(f"{field} ")


def test_a_question_at_every_limit_can_be_asked():
    assert request_fault(kind="ask", prompt="x" * 65_534, max_attempts=1000, timeout_ms=0) is None


def test_a_reason_is_one_short_printable_line_with_the_path():
    schema = {"properties": {"a\nb": {"items": {"type": "integer"}}}}
    reason = answer_fault({"a\nb": [1, "\x9b" * 9000]}, kind="json", schema=schema)
    assert reason.startswith(r"answer.a\nb[1] must be of type integer")
    assert reason.isprintable()
    assert len(reason) < 600


def test_nullable_does_not_exempt_null_from_an_enum():
    schema = {"type": "string", "nullable": True}
    assert answer_fault(None, kind="json", schema=schema) is None
    assert answer_fault(None, kind="json", schema={**schema, "enum": ["a"]})


def test_size_is_bounded_even_for_a_cycle():
    loop = []
    loop.append(loop)
    assert size_fault([None] * 9999) is None
    assert "10000 values" in size_fault([None] * 10_000)
    assert "64 deep" in size_fault(loop)


def test_retained_rejections_are_capped_and_count_the_rest():
    assert summarize_rejections(["a", "b"]) == ["a", "b"]
    assert summarize_rejections(["x" * 512] * 100) == ["x" * 512] * 15 + ["85 more omitted"]
