import json
import random
import shlex
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import apsw
import msgspec
import pytest

from flowkit import Engine
from journal import ManualClock
from projections import square as facts
from projections.square.model import ActivityFilter
from square import Square, SquareError
from square.flows import answering
from square.legacy import Counts, export, migrate
from square.reading.doctor import doctor
from tests.support.square_states import in_order, state_of
from tools.harness.old_squares import LONG_NAME, V1, old_state, write_v1
from tools.harness.processes import PATIENCE, eventually, python


def connect(path):
    """Connect through the product's own SQLite. Two copies in one process cannot see each other's locks."""
    connection = apsw.Connection(str(path))
    connection.set_busy_timeout(PATIENCE * 1000)
    return connection


def rows_of(path):
    with closing(sqlite3.connect(path)) as file:
        schema = sorted(file.execute("SELECT name, type, sql FROM sqlite_schema"))
        pragmas = ("application_id", "user_version", "journal_mode")
        tables = [name for name, kind, _ in schema if kind == "table"]
        return {
            "schema": schema,
            **{pragma: file.execute(f"PRAGMA {pragma}").fetchall() for pragma in pragmas},
            **{table: sorted(map(repr, file.execute(f"SELECT * FROM {table}"))) for table in tables},
        }


def everything_in(square):
    with square.journal.read() as tx:
        header, context, activities = facts.header(tx), facts.context(tx), []
        for head in facts.walk_activities(tx, ActivityFilter()):
            stored = msgspec.structs.asdict(facts.hydrate(tx, head)) | {"ordinal": None}
            activities.append({key: value for key, value in stored.items() if value is not None})
            if head.kind == "say":
                activities[-1]["say_ordinal"] = facts.say_ordinals(tx, [head.index])[head.index]
                activities[-1]["audience"] = facts.audience(tx, head.index)
        stored = {
            "config": {"hard_cap": header.hard_cap, "throttle_per_minute": header.throttle},
            "preamble": context.preamble,
            "warmup": context.warmup,
            "activities": activities,
            "routes": facts.routes(tx),
            "leases": [
                {"owner": o, **msgspec.to_builtins(x)} for o, x in sorted(facts.all_leases(tx).items())
            ],
        }
    return json.loads(json.dumps(stored | state_of(square), default=msgspec.to_builtins))


@pytest.mark.reference
@pytest.mark.parametrize("folder", ["square-v1", "square-v2"])
def test_every_recorded_file_migrates_to_its_expected_state_and_exports_to_its_twin(
    reference_data, tmp_path, folder
):
    originals = sorted((reference_data / folder).glob("*.square"))
    assert originals
    for original in originals:
        path, twin, exported = (tmp_path / f"{role}-{original.name}" for role in ("own", "twin", "out"))
        path.write_bytes(original.read_bytes())
        twin.write_bytes((reference_data / "square-v2" / original.name).read_bytes())
        expected = json.loads(original.with_suffix(".expected.json").read_bytes())
        expected["receipts"] = in_order(expected["receipts"])
        expected["leases"].sort(key=lambda lease: lease["owner"])

        assert migrate(path) == Counts(*(len(expected[part]) for part in Counts.__struct_fields__))
        with Square.open(path, clock=ManualClock(expected["at"])) as square:
            assert everything_in(square) == expected, original.name
            export(square, exported)
        report = doctor(path)
        assert (report.problems, report.checked) == ([], ["square"])
        assert rows_of(exported) == rows_of(twin), original.name


def test_a_migrated_square_keeps_its_inode_and_its_oddities_and_goes_on(tmp_path, clock):
    path = write_v1(tmp_path / "old.square")
    inode = path.stat().st_ino
    assert migrate(path) == Counts(4, 1, 0, 1)
    migrated = path.read_bytes()
    assert (migrate(path), path.read_bytes(), path.stat().st_ino) == (None, migrated, inode)
    assert rows_of(path)["journal_mode"] == [("wal",)]

    with Square.open(path, clock=ManualClock(4)) as square:
        assert square.snapshot().context == "\ufdd00041 is no escape"
        assert state_of(square)["revision"] == 12
        assert [one.kind for one in square.history()] == ["join", "join", "say"]
        assert square.participant(LONG_NAME).catch().activities[0].body == "\ud800\0"
        assert square.participant("rei").express("into a gap", reply="act/5").activity.id == "act/9"
        square.join("ghost")
        assert [one.last_active_at for one in square.participants() if one.name == "ghost"] == [5]


def test_an_export_migrates_back_to_the_same_square_and_replaces_no_file(tmp_path, clock):
    migrate(path := write_v1(tmp_path / "old.square"))
    with Square.open(path, clock=clock) as square:
        square.join("aoi").listen("rei")
        square.participant("rei").express("more")
        export(square, tmp_path / "out")
        with pytest.raises(SquareError, match="exists already"):
            export(square, path)
        with pytest.raises(SquareError, match="cannot be written"):
            export(square, tmp_path / "no" / "folder")
        migrate(tmp_path / "out")
        with Square.open(tmp_path / "out", clock=clock) as copy:
            assert everything_in(copy) == everything_in(square)


@pytest.mark.parametrize("seed", range(10))
def test_an_export_migrates_back_with_every_unlisten_in_effect(tmp_path, clock, seed):
    chance, names = random.Random(seed), ["rei", "Aoi", "kai"]

    def effects(square):
        with square.journal.read() as tx:
            audiences = [facts.audience(tx, one.index) for one in square.history() if one.kind == "say"]
            return square.history(), audiences, [facts.attention(tx, name) for name in names]

    with Square.in_memory("Busy.", clock=clock) as square:
        for _ in range(150):
            actor, other = square.join(chance.choice(names)), chance.choice(names)
            verb = chance.choices(
                ["listen", "unlisten", "ignore", "done", "say", "mention"], [8, 8, 1, 1, 4, 2]
            )
            match verb[0]:
                case "done":
                    actor.done()
                case "say":
                    actor.express("hm")
                case "mention":
                    actor.express("hm", mentions=square.join(other).name)
                case attend:
                    getattr(actor, attend)(other.upper())
        export(square, tmp_path / "out")
        migrate(tmp_path / "out")
        with Square.open(tmp_path / "out", clock=clock) as copy:
            assert effects(copy) == effects(square)
    assert doctor(tmp_path / "out").clean


def test_context_counts_existing_activities_and_a_window_shows_them_raw(tmp_path, cli):
    migrate(path := write_v1(tmp_path / "old.square"))
    assert cli("--location", path, "history", "--at", "act/7", "-B", 2, "--format", "id,kind").out == (
        "act/2\tjoin\nact/3\tread\nact/7\tsay\n"
    )
    assert json.loads(cli("--location", path, "history", "--json", "--limit", 1).out)["body"] == "\ud800\0"
    assert "\\ud800\\x00" in cli("--location", path, "history").out


def with_act(**act):
    return old_state(acts=[{"kind": "say", "actor": "a", "body": "", "at": 1, "index": 1, **act}])


def with_runtime(**changes):
    return old_state(runtime={"nextActIndex": 9, "observations": {}, "leases": {}, **changes})


INVALID = {
    "bad JSON": {"state": "{"},
    "no object": {"state": "[]"},
    "endless nesting": {"state": "[" * 100_000},
    "unknown key": {"state": old_state(colour="red")},
    "unprintable key": {"state": old_state(**{"\ud800": 1})},
    "null throttle": {"state": old_state(throttlePerMinute=None)},
    "cap of zero": {"state": old_state(hardCap=0)},
    "falling indexes": {"state": old_state(acts=old_state()["acts"][::-1])},
    "unassigned index": {"state": with_act(index=9)},
    "reply to itself": {"state": with_act(reply=1)},
    "null mentions": {"state": with_act(mentions=None)},
    "empty actor": {"state": with_act(actor="")},
    "unknown kind": {"state": with_act(kind="shout")},
    "unassigned receipt": {"state": with_runtime(observations={"a": {"act/9": {"state": "seen", "at": 1}}})},
    "bad receipt id": {"state": with_runtime(observations={"a": {"3": {"state": "seen", "at": 1}}})},
    "backward lease": {
        "state": with_runtime(leases={"a": {"leaseId": "x", "heartbeatAt": 2, "expiresAt": 1}})
    },
    "overflow in a route": {"state": json.dumps(old_state()).replace("1e+300", "1e999")},
    "later version": {"version": 3},
    "no check": {"schema": V1.replace(" CHECK(id=1)", "")},
    "without rowid": {"schema": f"{V1} WITHOUT ROWID"},
    "generated column": {"schema": V1[:-1] + ", twice AS (revision * 2))"},
    "extra table": {"then": "CREATE TABLE more (x)"},
    "no row": {"then": "DELETE FROM square_snapshot"},
    "another program": {"then": "PRAGMA application_id = 7"},
    "write-ahead log": {"then": "PRAGMA journal_mode = WAL"},
}


@pytest.mark.parametrize("fault", INVALID)
def test_an_invalid_file_is_refused_with_its_bytes_untouched(tmp_path, fault):
    path = write_v1(tmp_path / "old.square", **INVALID[fault])
    before = path.read_bytes()
    with pytest.raises(SquareError) as raised:
        migrate(path)
    assert (raised.value.code, path.read_bytes()) == ("invalid_args", before)


@pytest.mark.parametrize("words", [["status"], ["doctor"], ["build", "--force"], ["join", "--as", "a"]])
def test_other_commands_refuse_an_old_file_and_print_the_quoted_way_out(tmp_path, cli, words):
    path = write_v1(tmp_path / "it's $old.square")
    before = path.read_bytes()
    ran = cli("--location", path, *words, stdin=b"context")
    assert (ran.code, path.read_bytes()) == (2, before)
    assert "damaged" not in ran.err
    program, *arguments = shlex.split(ran.err.splitlines()[-1])
    assert program == "square"
    assert "4 activities, 1 receipt, 0 leases, 1 route" in cli(*arguments).out
    assert "current already" in cli(*arguments).out


def test_a_migration_killed_before_its_commit_leaves_the_old_file_whole(tmp_path):
    # More than SQLite's cache holds, so that it has begun to overwrite the file. Each is past the new limit.
    says = [
        {"kind": "say", "actor": "a", "body": "x" * 1_500_000, "at": 1, "index": index} for index in range(4)
    ]
    path = write_v1(tmp_path / "old.square", old_state(acts=says))
    before, rows = path.read_bytes(), rows_of(path)
    source = """
        import os, signal, sys
        from journal.stores.sqlite.session import SqliteSession
        from square.legacy import migrate
        SqliteSession.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        migrate(sys.argv[1])
    """
    with python(source, path) as process:
        assert process.wait(PATIENCE) == -signal.SIGKILL
    assert path.read_bytes() != before
    with pytest.raises(SquareError, match="older format"):
        Square.open(path)
    assert rows_of(path) == rows

    assert migrate(path).activities == 4
    with Square.open(path) as square:
        assert square.history()[3].body == says[3]["body"]


def test_a_write_that_commits_first_is_carried_and_two_migrators_convert_once(tmp_path):
    path = write_v1(tmp_path / "old.square")
    with ThreadPoolExecutor() as pool, closing(connect(path)) as old_writer:
        old_writer.execute("BEGIN IMMEDIATE")
        old_writer.execute("UPDATE square_snapshot SET state = ?", [json.dumps(with_act(body="last word"))])
        migrations = [pool.submit(migrate, path) for _ in range(2)]
        eventually((tmp_path / "old.square-locks" / "write").exists)
        old_writer.execute("COMMIT")
        assert {migration.result(PATIENCE) for migration in migrations} == {None, Counts(1, 1, 0, 1)}
        # This is what the older program checks under its lock, before each write.
        assert old_writer.execute("PRAGMA application_id").fetchone() != (0x53515245,)
    with Square.open(path) as square:
        assert [one.body for one in square.history()] == ["last word"]


def test_a_commit_waits_for_a_reader_of_the_old_file(tmp_path):
    path = write_v1(tmp_path / "old.square")
    with ThreadPoolExecutor() as pool, closing(connect(path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT 1 FROM square_snapshot").fetchall()
        migration = pool.submit(migrate, path)
        eventually((tmp_path / "old.square-journal").exists)
        assert reader.execute("SELECT revision FROM square_snapshot").fetchall() == [(12,)]
        reader.execute("COMMIT")
        assert migration.result(PATIENCE).activities == 4
    assert doctor(path).clean


def test_an_agent_answers_a_say_that_replies_into_a_gap(tmp_path):
    async def respond(prompt):
        return "Here."

    migrate(path := write_v1(tmp_path / "old.square"))
    with Square.open(path) as square, Engine(path, triggers=[answering("bot", respond)]):
        eventually(lambda: "bot" in [one.name for one in square.participants()])
        kai = square.join("kai")
        kai.express("@bot are you there?", reply="act/5")
        assert [one.body for one in kai.catch(idle=PATIENCE).activities] == ["Here."]
