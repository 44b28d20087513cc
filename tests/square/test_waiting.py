import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from journal.core.watch import Watch
from projections import square as facts
from projections.square.model import CatchLease
from square import Square, SquareError
from square.application import Application
from square.catch import Wanted
from tools.harness.processes import PATIENCE, eventually, python


@pytest.fixture
def asleep(build, monkeypatch):
    """Start a call in a thread, and return its future once it sleeps. Only a ring or the clock wakes it."""
    monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 2 * PATIENCE)
    sleep, sleeps = Watch.sleep, []

    def counted(watch, *, until=None, timeout=None):
        sleeps.append(watch)
        sleep(watch, until=until, timeout=None if timeout else timeout)

    def asleep(call, *arguments, **options):
        before = set(sleeps)
        future = pool.submit(call, *arguments, **options)
        eventually(lambda: set(sleeps) - before)
        return future

    monkeypatch.setattr(Watch, "sleep", counted)
    pool = ThreadPoolExecutor()
    asleep.sleeps = sleeps
    yield asleep
    pool.shutdown(wait=False)


def bodies(caught):
    return [one.body for one in caught.activities]


def test_an_idle_catch_sleeps_through_other_talk_and_wakes_for_its_own(build, asleep):
    _, rei, aoi, kai = build("rei", "aoi", "kai")
    waiting = asleep(aoi.catch, idle=60)
    for _ in range(20):
        rei.express("@kai not for aoi")
    kai.done()
    assert len(asleep.sleeps) == 1
    rei.express("@aoi now you")
    assert bodies(waiting.result(PATIENCE)) == ["@aoi now you"]


def test_an_idle_catch_expires_and_writes_nothing(build, asleep, clock):
    square, aoi = build("aoi")
    waiting = asleep(aoi.catch, idle=60)
    clock.advance(60)
    caught = waiting.result(PATIENCE)
    assert (caught.activities, caught.idle_expired, len(list(square.journal.events()))) == ((), True, 2)


def test_express_waits_out_a_hold_and_the_throttle_only_if_asked(build, asleep, clock):
    _, rei, aoi = build("rei", "aoi", throttle=1)
    aoi.hold()
    with pytest.raises(SquareError, match="held by @aoi"):
        rei.express("one")
    waiting = asleep(rei.express, "one", wait=600)
    aoi.resume()
    assert waiting.result(PATIENCE).waited

    with pytest.raises(SquareError, match="wait 60 s"):
        rei.express("two", wait=59)
    waiting = asleep(rei.express, "two", wait=60)
    clock.advance(60)
    assert waiting.result(PATIENCE).activity.at == clock.now()


def test_a_wait_under_a_hold_gives_up_in_time(build, asleep, clock):
    _, rei = build("rei")
    rei.hold()
    waiting = asleep(rei.express, "x", wait=30)
    clock.advance(30)
    assert waiting.exception(PATIENCE).facts["activity_unsent"]


@pytest.mark.parametrize("turns", range(6))
def test_a_catch_that_is_cancelled_at_any_moment_has_taken_nothing(build, turns):
    _, rei, aoi = build("rei", "aoi")
    rei.express("@aoi hello")

    async def give_up():
        catching = asyncio.create_task(aoi.acatch())
        for _ in range(turns):
            await asyncio.sleep(0)
        catching.cancel()
        await asyncio.wait([catching])
        return [] if catching.cancelled() else bodies(catching.result())

    assert asyncio.run(give_up()) + bodies(aoi.catch()) == ["@aoi hello"]


@pytest.mark.parametrize("seconds", [0, 1e-6, 1e-4, 1e-3, 1e-2])
@pytest.mark.parametrize("bound", ["wait_for", "timeout"])
def test_a_catch_that_times_out_as_a_say_arrives_returns_it_or_leaves_it(build, bound, seconds):
    _, rei, aoi = build("rei", "aoi")

    async def give_up():
        asyncio.get_running_loop().call_later(seconds, rei.express, "@aoi hello")
        try:
            if bound == "wait_for":
                return bodies(await asyncio.wait_for(aoi.acatch(idle=60), seconds))
            async with asyncio.timeout(seconds):
                return bodies(await aoi.acatch(idle=60))
        except TimeoutError:
            return bodies(await aoi.acatch(idle=60))

    assert asyncio.run(asyncio.wait_for(give_up(), PATIENCE)) == ["@aoi hello"]


def test_the_async_twins_wait_without_blocking_the_loop(build):
    square, rei, aoi = build("rei", "aoi")

    async def talk():
        stream = square.astream(for_="aoi")
        rei.hold()
        both = asyncio.gather(aoi.acatch(idle=60), rei.aexpress("@aoi hello", wait=60))
        with pytest.raises(SquareError, match="held"):
            await aoi.aexpress("x")
        aoi.resume()
        caught, said = await both
        streamed = await anext(stream)
        await stream.aclose()
        return bodies(caught), said.waited, streamed.body

    assert asyncio.run(talk()) == (["@aoi hello"], True, "@aoi hello")


def test_a_stream_starts_where_asked_survives_a_reset_and_ends_with_the_square(build, asleep):
    square, rei, _ = build("rei", "aoi")
    rei.express("@aoi one")
    rei.express("two")
    assert next(square.stream(after="act/0")).id == "act/1"
    assert next(square.stream(for_="AOI", last=1)).body == "@aoi one"
    assert next(square.stream(last=1)).body == "two"
    assert square.participants()[0].pending_mention_count == 1

    stream = square.stream()
    waiting = asleep(next, stream)
    Square.build(square.journal, "Again.", force=True).join("kai")
    assert waiting.result(PATIENCE).actor == "kai"
    square.close()
    assert list(stream) == []


def leased_catch(asleep, square, name, **options):
    return asleep(Application(square, name).catch_idle, Wanted(), 100_000, **options)


def presence(square, name):
    return next(one.presence for one in square.participants() if one.name == name)


def test_a_waiting_catch_holds_a_lease_that_heartbeats_renew_without_events(build, asleep, clock):
    square, _, _ = build("rei", "aoi")
    waiting = asleep(Application(square, "aoi").catch_idle, Wanted(), 400_000)
    for _ in range(3):
        slept = len(asleep.sleeps)
        clock.advance(100)
        eventually(lambda: len(asleep.sleeps) > slept)  # noqa: B023
        assert presence(square, "aoi") == "watching"
    clock.advance(100)
    assert waiting.result(PATIENCE)[0] == "stale"
    assert (presence(square, "aoi"), len(list(square.journal.events()))) == ("active", 3)


def test_a_second_waiting_catch_is_refused_unless_it_replaces_the_first(build, asleep):
    square, rei, aoi = build("rei", "aoi")
    first = leased_catch(asleep, square, "aoi")
    with pytest.raises(SquareError, match="another catch"):
        Application(square, "AOI").catch_idle(Wanted(), 1)
    second = leased_catch(asleep, square, "aoi", replace=True)
    assert first.result(PATIENCE)[0] == "replaced"
    assert presence(square, "aoi") == "watching"
    aoi.join(takeover=True)
    rei.express("@aoi for the newcomer")
    assert second.result(PATIENCE)[0] == "replaced"
    assert bodies(aoi.catch()) == ["@aoi for the newcomer"]


def test_a_hold_keeps_a_waiting_catch_waiting_and_a_resume_restarts_its_timer(build, asleep, clock):
    square, rei, _, _ = build("rei", "aoi", "kai")
    rei.express("@aoi before the hold")
    rei.hold()
    aoi_waits, kai_waits = leased_catch(asleep, square, "aoi"), leased_catch(asleep, square, "kai")
    slept = len(asleep.sleeps)
    clock.advance(150)
    eventually(lambda: len(set(asleep.sleeps[slept:])) == 2)
    assert not aoi_waits.done()

    slept = len(asleep.sleeps)
    rei.resume()
    assert bodies(aoi_waits.result(PATIENCE)[1]) == ["@aoi before the hold"]
    eventually(lambda: len(asleep.sleeps) > slept)
    assert not kai_waits.done()
    clock.advance(100)
    assert kai_waits.result(PATIENCE)[0] == "stale"


def test_last_words_are_handed_over_before_the_end_is_reported(build, asleep):
    square, rei, aoi = build("rei", "aoi", cap=1)
    waiting = leased_catch(asleep, square, "rei")
    rei.express("@aoi goodbye")
    assert waiting.result(PATIENCE)[0] == "capped"
    rei.done()
    outcomes = [Application(square, "aoi").catch_idle(Wanted(), 1)[0] for _ in range(2)]
    assert outcomes == ["caught", "quorum"]

    square.join("kai")
    waiting = leased_catch(asleep, square, "kai")
    aoi.done()
    assert waiting.result(PATIENCE)[0] == "quorum"


@pytest.mark.slow
def test_catches_in_several_processes_never_take_a_say_twice(build, location):
    _, rei, _ = build("rei", "aoi")
    catcher = """
        import sys
        from square import Square
        with Square.open(sys.argv[1]) as square:
            print("ready")
            while True:
                says = square.participant("aoi").catch(idle=60, limit=1).activities
                if says[0].body.endswith("stop"):
                    break
                print(says[0].id)
    """
    with ExitStack() as stack:
        catchers = [stack.enter_context(python(catcher, location)) for _ in range(3)]
        assert [one.stdout.readline() for one in catchers] == ["ready\n"] * 3
        sent = [rei.express(f"@aoi {number}").activity.id for number in range(150)]
        for _ in catchers:
            rei.express("@aoi stop")
        taken = [one.stdout.read().split() for one in catchers]
    assert sorted(id for ids in taken for id in ids) == sorted(sent)
    assert sum(map(bool, taken)) > 1


def test_speakers_in_several_processes_never_pass_the_cap(build, location):
    square, _, aoi = build("rei", "aoi", cap=40)
    speaker = """
        import sys
        from square import Square, SquareError
        with Square.open(sys.argv[1]) as square:
            try:
                while True:
                    square.participant("rei").express("@aoi again")
            except SquareError as refusal:
                print(refusal.code)
    """
    with python(speaker, location) as one, python(speaker, location) as other:
        assert one.stdout.read() == other.stdout.read() == "capped\n"
    assert [say.number for say in aoi.catch(limit=100).activities] == list(range(1, 41))
    assert square.history(limit=1)[0].id == "act/41"


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_clock_at_a_fraction_of_a_millisecond_judges_a_lease_in_whole_ones(build, clock, fraction):
    square, _ = build("aoi")
    start = clock.now()
    with square.journal.write() as tx:
        facts.put_lease(tx, "aoi", CatchLease("id", start + fraction, start + 1000 + fraction))
    for later, presence in [(999.75, "watching"), (1000 + fraction, "active"), (1000.75, "active")]:
        clock.set(start + later)
        assert square.participants()[0].presence == presence
        with square.journal.read() as tx:
            assert facts.lease_time(tx) == tx.now == start + int(later)
