"""The workflow trials, on DBOS, in its best ordinary set-up. `flowkit_flows` has their twins."""

import asyncio
import sqlite3
import statistics
import threading
import time
from contextlib import closing, contextmanager

from dbos import DBOS, DBOSClient, SetWorkflowID

from tools.bench.speed import subject
from tools.bench.speed.subject import CHAIN_STEPS, CONCURRENT_FLOWS, FATAL_STEP, PARALLEL_STEPS, arate, rate


def url_of(location):
    return location if "://" in location else f"sqlite:///{location}"


@contextmanager
def launched(location, **settings):
    if "://" not in location:
        # The mode stays with the file. DBOS leaves `synchronous` at SQLite's default, which is FULL.
        with closing(sqlite3.connect(location)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bench", "system_database_url": url_of(location), "log_level": "ERROR", **settings})
    DBOS.launch()
    yield
    DBOS.destroy()


@DBOS.step()
async def add_one(n):
    return n + 1


@DBOS.step()
def add_one_in_thread(n):
    return n + 1


@DBOS.workflow()
async def chain(steps, n=0):
    for _ in range(steps):
        n = await add_one(n)
    return n


@DBOS.workflow()
def chain_in_thread(steps):
    n = 0
    for _ in range(steps):
        n = add_one_in_thread(n)
    return n


@DBOS.workflow()
async def fan_out(steps):
    return await asyncio.gather(*(add_one(n) for n in range(steps)))


@DBOS.step()
def delay_since(sent):
    return time.monotonic() - sent


@DBOS.workflow()
def signalled():
    return delay_since(DBOS.recv("go"))


@DBOS.step()
async def delay_on_loop(sent):
    return subject.delay_of_turn(sent)


@DBOS.step()
def delay_in_thread(sent):
    return subject.delay_of_turn(sent)


@DBOS.workflow()
async def conversation():
    return [await delay_on_loop(await DBOS.recv_async("go")) for _ in range(subject.SIGNALS)]


@DBOS.workflow()
def conversation_in_thread():
    return [delay_in_thread(DBOS.recv("go")) for _ in range(subject.SIGNALS)]


@DBOS.step()
def announce_and_hang(n):
    print(n, flush=True)
    threading.Event().wait()


@DBOS.workflow()
def interrupted():
    n = 0
    for _ in range(FATAL_STEP):
        n = add_one_in_thread(n)
    return announce_and_hang(n)


def timed(location, count, warm_up, work, expected):
    async def both():
        await warm_up()
        return await arate(count, work, expected)

    with launched(location):
        return asyncio.run(both())


def async_code(location):
    return timed(location, CHAIN_STEPS, lambda: chain(3), lambda: chain(CHAIN_STEPS), CHAIN_STEPS)


def sync_code(location):
    with launched(location):
        chain_in_thread(3)
        return rate(CHAIN_STEPS, lambda: chain_in_thread(CHAIN_STEPS), CHAIN_STEPS)


def concurrent(location):
    return timed(
        location,
        CONCURRENT_FLOWS,
        lambda: chain(3),
        lambda: asyncio.gather(*(chain(3, n) for n in range(CONCURRENT_FLOWS))),
        [n + 3 for n in range(CONCURRENT_FLOWS)],
    )


def parallel(location):
    expected = [n + 1 for n in range(PARALLEL_STEPS)]
    return timed(location, PARALLEL_STEPS, lambda: fan_out(3), lambda: fan_out(PARALLEL_STEPS), expected)


def signal(location):
    def run_once(id, started):
        with SetWorkflowID(id):
            handle = DBOS.start_workflow(signalled)
        started()
        return handle.get_result()

    with launched(location, notification_listener_polling_interval_sec=0.001):
        return subject.signal_delay(__spec__.name, location, run_once)


def send_signals(location):
    client = DBOSClient(system_database_url=url_of(location))
    for id in subject.each_waiting_run():
        client.send(id, time.monotonic(), "go")


def message(location, loop=lambda: asyncio.run(conversation())):
    with launched(location, notification_listener_polling_interval_sec=0.001), SetWorkflowID("conversation"):
        return statistics.median(subject.while_sending(__spec__.name, location, loop)) * 1000


def message_in_thread(location):
    return message(location, conversation_in_thread)


def send_messages(location):
    client = DBOSClient(system_database_url=url_of(location))
    for _ in subject.each_turn():
        client.send("conversation", time.monotonic(), "go")


def first_result(location):
    with launched(location):
        print(chain_in_thread(1), flush=True)


def reach_fatal_step(location):
    with launched(location), SetWorkflowID("interrupted"):
        DBOS.start_workflow(interrupted).get_result()


if __name__ == "__main__":
    subject.main(globals())
