"""The original's own answers, step by step."""

import json

import pytest

from tests.support.square_traces import check_trace


@pytest.mark.reference
@pytest.mark.slow
def test_every_recorded_trace_matches_at_each_step_and_at_its_end(reference_data):
    lines = (reference_data / "square-traces.jsonl").read_bytes().splitlines()
    assert lines
    for trace in map(json.loads, lines):
        check_trace(trace, ":memory:")
