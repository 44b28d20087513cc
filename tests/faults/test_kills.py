import json

import pytest

from journal import Journal
from journal.common.locations import is_url
from square import Square
from tools.evidence.workload import Booked, World, audit, play
from tools.harness.processes import output_of


def test_no_kill_of_a_worker_or_a_speaker_breaks_a_promise(tmp_path, location):
    source = """
        import json, pathlib, sys
        from tools.evidence.kills import kill_repeatedly
        folder, url = pathlib.Path(sys.argv[1]), sys.argv[2] or None
        print(json.dumps(kill_repeatedly(folder, kills=25, seed=0, url=url)))
    """
    counts, broken = json.loads(output_of(source, tmp_path, location if is_url(location) else ""))
    assert broken == []
    assert counts["runs taken over"] > 0


def book_again(journal, world):
    with journal.write() as tx:
        tx.append("books", Booked("order-1"))


def say_again(journal, world):
    Square.open(journal).participant("shop").express("shipped order-1", mentions="ops", force=True)


@pytest.mark.parametrize(
    ("mischief", "complaint"),
    [
        (lambda _, world: world.note("ran", "order-1/a"), "order-1/a ran again after it had settled"),
        (lambda _, world: world.note("ran", "order-1/wire"), "order-1 was wired 2 times"),
        (lambda _, world: world.note("said", "hello-2"), "'@greeter hello-2' is lost"),
        (lambda _, world: world.note("started", "order-2"), "order-2 is lost"),
        (book_again, "order-1 was booked 2 times"),
        (say_again, "'shipped order-1' was said 2 times"),
    ],
)
def test_the_audit_notices_a_broken_promise(tmp_path, mischief, complaint):
    with Journal(":memory:") as journal:
        play(journal, world := World(tmp_path / "world", journal))
        mischief(journal, world)
        assert complaint in audit(journal, world)
