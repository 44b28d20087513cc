import pytest

from square import SquareError
from tools.evidence.flips import flip
from tools.evidence.fuzzing import PARSERS, fuzz
from tools.evidence.tally import Tally
from tools.harness.old_squares import old_state


def test_the_doctor_finds_each_flipped_bit_in_an_event(tmp_path):
    flip(tmp_path, tally := Tally(), seed=0, flips=100)
    assert tally.broken == []
    assert tally.seen["found"] > 80  # A page may keep a stale copy of a row, which nothing reads.


def test_a_flipped_bit_anywhere_is_found_or_has_changed_nothing(tmp_path):
    flip(tmp_path, tally := Tally(), seed=0, flips=30, anywhere=True)
    assert (tally.broken, tally.faults) == ([], 30)


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_reads_mangled_input_rightly_or_refuses_it_clearly(tmp_path, name):
    fuzz(name, tmp_path, tally := Tally(), seed=0, effort=2000)
    assert tally.broken == []
    assert tally.seen["refused"] > 0


def test_an_old_file_s_unknown_key_reaches_the_refusal_without_its_controls(tmp_path):
    with pytest.raises(SquareError, match="clear") as refused:
        PARSERS["version 1 squares"].read(old_state(**{"\x1b[2Jclear\r": 0}), tmp_path / "old")
    assert str(refused.value).isprintable()
