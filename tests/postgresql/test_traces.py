"""The original square's own answers, on PostgreSQL: a sample always, and the rest with `--postgres`."""

import json

import pytest

from tests.support.square_traces import check_trace

PARTS = 20


@pytest.mark.reference
@pytest.mark.parametrize(
    "part", [0, *(pytest.param(part, marks=pytest.mark.moved_to_postgres) for part in range(1, PARTS))]
)
def test_recorded_traces_match_at_each_step_and_at_their_end(reference_data, postgres_location, part):
    lines = (reference_data / "square-traces.jsonl").read_bytes().splitlines()[part::PARTS]
    assert lines
    for number, line in enumerate(lines):
        check_trace(json.loads(line), f"{postgres_location}_{number}")
