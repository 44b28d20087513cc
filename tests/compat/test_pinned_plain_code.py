"""Runs that 0.1.0 parked finish, though it recorded less, allowed more, and had another hash seed."""

from pathlib import Path

import pytest

from flowkit import Engine
from journal import Journal
from journal.transfer import import_log
from tools.evidence import parked_code
from tools.evidence.parked_code import IDS, NAMES, PROGRAMS

RESULTS = {
    "over_a_set": NAMES,
    "over_a_set_of_ids": sorted(map(str, IDS)),
    "over_part_of_each_member": 8,
    "given_a_set_as_a_list": 8,
    "tests_a_reference": "somebody",
    "loops_over_a_set": [f"hello {name}" for name in NAMES],
    "in_its_order": ["quick 0", "slow 1"],
    "gives_up": "gave up",
    "equal_calls_afterwards": 2,
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_it_finishes_and_repeats_nothing(program):
    parked_code.ran.clear()
    with Journal(":memory:") as journal:
        with (Path(__file__).parent / "pinned" / "format-1-plain-code.jsonl").open("rb") as file:
            import_log(file, journal)
        with Engine(journal, flows=[program]) as engine:
            engine.signal(program.name, "go")
            result = engine.handle(program.name).result()
    assert (sorted(result) if program.name == "over_a_set_of_ids" else result) == RESULTS[program.name]
    assert parked_code.ran == (["equal"] * 2 if program.name == "equal_calls_afterwards" else [])
