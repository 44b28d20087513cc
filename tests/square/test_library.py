import pickle

import pytest

from journal import Event, Unstorable
from projections import square as facts
from projections import verify
from projections.square.model import Route
from square import Square, SquareError
from square.admission import Utterance
from square.express import express
from square.reading import presence
from square.writing import operations
from tests.support.square_states import state_of


def refusal(call, *arguments, **options):
    with pytest.raises(SquareError) as raised:
        call(*arguments, **options)
    return raised.value


def ids(activities):
    return [activity.id for activity in activities]


def test_two_participants_talk_and_a_new_process_reads_it(build, location):
    square, rei, aoi = build("rei", "aoi")
    said = rei.express("@aoi can you review the changelog?")
    caught = aoi.catch(idle=60)
    answer = aoi.express("Looks right.", reply=caught.activities[0].id)
    square.close()

    assert said.activity.id == caught.consumed_through == "act/2"
    assert [(one.name, one.route) for one in answer.audience] == [("rei", "reply")]
    with Square.open(location) as again:
        assert [one.body for one in again.participant("REI").catch().activities] == ["Looks right."]


def test_a_misspelt_name_gets_a_suggestion_and_code_is_no_mention(build):
    _, rei, _ = build("rei", "reviewer")
    error = refusal(rei.express, "@reveiwer please look")
    assert "did you mean @reviewer?" in str(error)
    assert error.facts["suggestions"] == {"reveiwer": "reviewer"}
    assert pickle.loads(pickle.dumps(error)).facts == error.facts
    assert rei.express("```python\n@dataclass\nclass Point: ...\n```").activity.mentions == ()


def test_sparse_receipts_keep_the_cursor_the_unread_and_the_pending_apart(build):
    square, rei, aoi, kai = build("rei", "aoi", "kai")
    rei.express("@aoi first")
    kai.express("@aoi second")
    kai.express("@aoi third")
    rei.express("for nobody")

    picked = aoi.catch(from_="kai", limit=1)
    assert (ids(picked.activities), picked.remaining, picked.consumed_through) == (["act/4"], 1, "act/2")
    exact = aoi.catch(id="act/5")
    before = state_of(square)
    assert (exact.remaining, aoi.catch(id="act/5")) == (1, exact)
    assert state_of(square) == before
    mine = before["roster"][1]
    assert (mine["cursor"], mine["behind"], mine["pending"], mine["presence_anchor"]) == (2, 3, [3], 5)

    aoi.done()
    aoi.join()
    mine = state_of(square)["roster"][1]
    assert (mine["behind"], mine["pending"], mine["unseen"]) == (0, [], [3])
    assert ids(aoi.catch().activities) == ["act/3"]


def test_takeover_is_one_commit_and_one_revision(build):
    square, rei = build("rei")
    before = state_of(square)["revision"]
    assert rei.join(takeover=True).kind == "taken-over"
    left, joined = list(square.journal.events())[-2:]
    assert (left.type, joined.type, left.transaction) == ("square.left", "square.joined", joined.transaction)
    assert state_of(square)["revision"] == before + 1


def test_an_implicit_join_leaves_alone_whoever_chose_to_go(build):
    square, _, aoi = build("rei", "aoi")
    aoi.done()
    with square.journal.write() as tx:
        states = [operations.join_implicitly(tx, name) for name in ("new", "rei", "aoi")]
        assert (states, facts.standing_names(tx)) == (["joined", "active", "done"], ["rei", "new"])


class Noted(Event, tag="test.noted"):
    text: str


def test_a_say_commits_or_rolls_back_with_the_transaction_around_it(open_journal):
    journal = open_journal(events=[Noted])
    with Square.build(journal, "Shared.") as square:
        square.join("bot")
        aoi = square.join("aoi")

    def note_and_say(body, then=lambda: None):
        with journal.write() as tx:
            tx.append("notes", Noted(body))
            express(tx, "bot", Utterance(f"@aoi {body}"))
            then()

    with pytest.raises(ZeroDivisionError):
        note_and_say("lost", lambda: 1 / 0)
    note_and_say("kept")
    assert [one.body for one in aoi.catch().activities] == ["@aoi kept"]
    assert [record.event.text for record in journal.events(stream="notes")] == ["kept"]


def test_a_forced_build_starts_afresh_and_erases_nothing(open_journal):
    journal = open_journal(events=[Noted])
    Square.build(journal, "Old.").join("rei").express("old words")
    with journal.write() as tx:
        tx.append("notes", Noted("mine"))
    assert refusal(Square.build, journal, "New.").code == "conflict"

    square = Square.build(journal, "New.", cap=1, force=True)
    assert (square.history(), state_of(square)["revision"], square.status().hard_cap) == ([], 0, 1)
    assert square.participant("aoi").join().activity.id == "act/0"
    assert {"square.said", "test.noted"} <= {record.type for record in journal.events()}
    assert verify(journal, projections=[facts.PROJECTION]).clean


def test_opening_a_journal_without_a_square_adds_nothing_to_it(open_journal, location):
    journal = open_journal()
    assert refusal(Square.open, location).code == "not_found"
    with journal.read() as tx:
        assert tx.catalog() == {}


@pytest.mark.parametrize(
    "options", [{"cap": 0}, {"throttle": 1.5}, {"cap": True}, {"template": "x"}, {"context": " \n"}]
)
def test_a_refused_build_makes_no_file(tmp_path, options):
    assert refusal(Square.build, tmp_path / "a.square", **{"context": "x", **options}).code == "invalid_args"
    assert list(tmp_path.iterdir()) == []


def test_the_context_is_the_builders_text_and_then_the_guides():
    with Square.in_memory("\ufeff# Plan\r\nShip.\r\n", template="brainstorm") as square:
        context = square.snapshot().context
    assert context.startswith("# Plan\nShip.\n## How this square works\n")
    assert "\n\n## This is a brainstorm" in context


def test_a_snapshot_answers_after_later_writes_and_after_closing(build):
    square, rei, aoi = build("Rei", "aoi")
    aoi.express("@rei one")
    aoi.express("@rei two")
    rei.catch(limit=1)
    aoi.hold("lunch")
    snapshot = square.snapshot()
    rei.catch()
    square.close()
    assert [snapshot.delivered("REI", id) for id in ("act/2", "act/3")] == [True, False]
    assert (snapshot.act_count, snapshot.held.by, snapshot.held.reason) == (5, "aoi", "lunch")
    assert [seat.consumed_through for seat in snapshot.participants] == ["act/2", "act/4"]


def test_bodies_and_names_are_taken_up_to_their_limits(build):
    square, rei = build("rei")
    body = "é" * (1 << 19)
    assert rei.express(body).activity.body == body
    assert "1 MiB" in str(refusal(rei.express, body + "!"))
    assert "1 MiB" in str(refusal(rei.hold, body + "!"))
    assert square.join("n" * 256).name == "n" * 256
    assert refusal(square.join, "n" * 257).code == refusal(rei.listen, "n" * 257).code == "invalid_name"
    assert "not UTF-8" in str(refusal(rei.express, "half \ud83d"))


@pytest.mark.parametrize("unit", ["@rei ", "`@x` ", "@rei`", "\0\ufdd0 "])
@pytest.mark.slow
def test_a_body_full_of_markup_is_kept_as_it_is(build, unit):
    square, rei = build("rei")
    body = unit * 100_000
    rei.express(body)
    assert square.history(limit=1)[0].body == body


def test_a_body_is_stored_once(tmp_path):
    with Square.build(tmp_path / "a.square", "x") as square:
        aoi = square.join("aoi")
        square.join("rei").express("@aoi a-needle-in-the-file")
        aoi.catch()
    assert (tmp_path / "a.square").read_bytes().count(b"a-needle-in-the-file") == 1


@pytest.mark.parametrize("idle", [-1, float("nan"), float("inf"), "5m"])
def test_an_impossible_wait_is_refused(build, idle):
    _, rei = build("rei")
    assert refusal(rei.catch, idle=idle).code == refusal(rei.express, "x", wait=idle).code == "invalid_args"


def test_a_say_for_someone_else_is_perceived_without_its_body(build):
    square, rei, _, _ = build("rei", "aoi", "kai")
    rei.express("@aoi between us")
    with square.journal.read() as tx:
        seen = [
            presence.as_seen_by(tx, facts.activity(tx, 3), viewer) for viewer in ("REI", "aoi", "kai", None)
        ]
    assert [one.body for one in seen] == ["@aoi between us"] * 2 + [None] * 2
    assert seen[2].mentions == ("aoi",)


def test_history_filters_before_it_limits_across_many_pages(build):
    square, _, _, _ = build("rei", "aoi", "kai")
    with square.journal.write() as tx:
        for number in range(350):
            express(tx, "kai" if number in (1, 2) else "rei", Utterance(f"@aoi n{number}."))
    assert ids(square.history(mention="aoi", from_="kai", order="desc")) == ["act/5", "act/4"]
    assert ids(square.history(mention="aoi", grep=r"(N[03]{1}\.)+", limit=1)) == ["act/6"]
    assert ids(square.history(fixed="n34", after="act/37", limit=2)) == ["act/343", "act/344"]
    assert len(square.history(mention="aoi", after="act/3")) == 349
    assert len(square.history()) == 353


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("(a|aa)+$", "was stopped"),
        ("(", "not a regular expression"),
        ("(a{999}){999}", "repeats too much"),
        ("(?x)a{ 9 }", "verbose mode"),
        ("a|(?R)", "recursion"),
        ("(" * 16 + "a" + ")+" * 16, "repeats too much"),
    ],
)
def test_a_bad_or_runaway_search_stops_with_a_message(build, monkeypatch, pattern, complaint):
    monkeypatch.setattr("square.reading.search._ALLOWANCE_SECONDS", 0.1)
    square, rei = build("rei")
    rei.express("a" * 80 + "!")
    assert complaint in str(refusal(square.history, grep=pattern))


def test_routes_keep_their_order_and_duplicates_and_log_only_the_difference(build):
    square, _ = build("rei")
    a, b, c = (Route("/x", name, "s", "codex", "codex-queue", {"threadId": "t"}, 1) for name in "abc")
    for routes, changed in [([a, b, b], True), ([a, b, b], False), ([b, b, c], True), ([c, b], True)]:
        before = state_of(square)["revision"]
        with square.journal.write() as tx:
            assert facts.replace_routes(tx, routes) is changed
            assert facts.routes(tx) == routes
        assert state_of(square)["revision"] == before + changed
    assert [len(r.event.added) for r in square.journal.events(types=["square.routes_changed"])] == [3, 1, 1]
    assert verify(square.journal, projections=[facts.PROJECTION]).clean


def test_a_page_of_pending_says_never_splits_a_bell(build):
    square, rei, aoi, _, _ = build("rei", "aoi", "kai", "jo")
    rei.express("all of you", bell=True)
    rei.express("@jo @kai and you two")
    aoi.catch()
    with square.journal.read() as tx:
        pages = [facts.pending_audience(tx, after, 5, 1) for after in (-1, 4)]
    found = [([one.name for one in page.items[0].recipients], page.has_more) for page in pages]
    assert found == [(["kai", "jo"], True), (["jo", "kai"], False)]


def test_a_receipt_keeps_its_first_time_and_needs_an_assigned_index(build):
    square, _ = build("Rei")
    with square.journal.write() as tx:
        assert [facts.mark_seen(tx, "rei", [0, 0], at) for at in (5, 9)] == [1, 0]
        assert (facts.receipt(tx, "REI", 0).at, facts.receipt_facts(tx, "rei").latest_at) == (5, 5)
        with pytest.raises(Unstorable):
            facts.mark_seen(tx, "rei", [1], 5)
