import json

from flowkit import Engine, RetryPolicy, action, step, wait_for
from tests.support.running import parked


@action(retry=RetryPolicy(initial=0.001))
async def talk() -> None:
    for value in ["Hel"] if step().attempt == 1 else ["Hel", "lo\x1b[2J", {"tokens": 2}]:
        step().stream("out").write(value)
    if step().attempt == 1:
        raise ConnectionError
    await wait_for("go")
    step().stream("out").write("Bye")


def test_a_stream_is_printed_so_far_or_followed_to_its_end(flowkit, location):
    with Engine(location) as engine:
        parked(engine.start(talk(), id="r"))
        printed = flowkit("stream r out")
        assert printed.stdout == 'Hel\nHello\\x1b[2J\n{"tokens":2}\n'
        assert "as attempt 2" in printed.stderr
        assert "has 4 items" in flowkit.refusal("stream r out --after 5")
        assert "no run" in flowkit.refusal("stream other out")
        assert "this run's streams are out" in flowkit("stream r ot").stderr
        engine.signal("r", "go")
        lines = flowkit("stream r out --after 3 --follow --json").stdout.splitlines()
    assert [(item["offset"], item["value"]) for item in map(json.loads, lines)] == [
        (4, {"tokens": 2}),
        (5, "Bye"),
    ]
