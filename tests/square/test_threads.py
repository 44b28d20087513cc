"""Threads, and no longer listening."""

import json
import shlex

import pytest

from square import Square, SquareError
from square.legacy import export, migrate
from tools.harness.processes import command


def test_a_thread_is_a_say_with_every_reply_under_it_from_any_of_them(build, cli):
    square, rei, aoi = build("rei", "aoi")
    first = rei.express("@aoi ready?").activity
    aside = rei.express("Something else.").activity
    thread = [first]
    for number in range(300):
        aoi.express("Unrelated.", reply=aside.id)
        thread.append(aoi.express(f"Reply {number}.", reply=thread[number // 2].id).activity)
    assert square.thread(first.id) == square.thread(thread[-1].id) == thread
    assert not square.snapshot().delivered("aoi", first.id)

    out = cli("thread", thread[1].id, "--limit", 2).out
    assert ("@aoi ready?" in out, "Reply 0." in out, "Unrelated" in out) == (True, True, False)
    page = json.loads(cli(*shlex.split(out.splitlines()[-1])[1:], "--json").out)
    assert ([one["body"] for one in page["activities"]], page["hasMore"]) == (["Reply 1.", "Reply 2."], True)
    with pytest.raises(SquareError, match="there is no act/999"):
        square.thread("act/999")


def test_unlisten_ends_listening_and_nothing_else(build, cli, location):
    _, rei, aoi, _ = build("rei", "aoi", "kim")
    aoi.listen("rei"), aoi.listen("kim")
    assert "@aoi no longer listens to @REI" in cli("--as", "aoi", "unlisten", "REI").out
    assert (aoi.listening(), aoi.unlisten("rei")) == (["kim"], False)
    assert rei.express("To the air.").audience == ()
    assert [one.name for one in rei.express("@aoi to you").audience] == ["aoi"]
    aoi.ignore("rei")
    assert aoi.unlisten("rei") is False
    assert rei.express("@aoi ignored").audience == ()
    assert "@aoi no longer listens to @REI" in command("journal", "events", location).stdout
    assert "clean" in cli("doctor").out


def test_an_export_leaves_an_unlisten_out(build, tmp_path):
    square, rei, aoi = build("rei", "aoi")
    aoi.listen("rei"), aoi.unlisten("rei"), rei.express("@aoi hello")
    export(square, tmp_path / "old.square")
    migrate(tmp_path / "old.square")
    with Square.open(tmp_path / "old.square") as back:
        assert back.history() == square.history()
        assert back.participant("aoi").listening() == []
