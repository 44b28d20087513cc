"""How long each page of the console takes to open, on a large journal of real runs and talk.

python tools/bench/console_pages.py FOLDER [EVENTS]

The journal is built in FOLDER unless it is there already. The exit status is 1 if a page was too slow.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from flowkit import Engine, Node, action, confirm, done, each, flow, step
from journal import Journal
from projections import flows
from square import Square
from square.flows import Said, say

LIMIT_MS = 300
REPEATS = 5
AT_ONCE = 500


@action
async def count_up(size: int) -> list[int]:
    return list(range(size))


@action
async def double(number: int) -> int:
    return 2 * number


@action
async def refuse() -> None:
    raise ValueError("this always fails")


@action
async def dictate(tokens: int) -> None:
    for number in range(tokens):
        step().stream("answer").write(f" token {number}")


@flow
def chain(number: int) -> Node[int]:
    return double(double(double(number).output).output)


@flow
def fan_out(size: int) -> Node[list[int]]:
    return each(count_up(size).output, double, concurrency=AT_ONCE)


@flow
def family(size: int) -> Node[list[int]]:
    return each(count_up(size).output, lambda number: chain.child(number), concurrency=AT_ONCE)


@flow
def countdown(left: int) -> Node[None]:
    return countdown.to(left - 1) if left else done(None)


@flow
def approval(number: int) -> Node[bool]:
    return confirm(f"Approve order {number}?")


@flow
def announce() -> Node[Said]:
    return say("herald", "The journal is ready.", to=["agent0"])


def position(journal):
    with journal.read() as tx:
        return tx.position


def talk(journal, square, until):
    agents = [square.join(f"agent{number}") for number in range(50)]
    square.join("rare").express("@agent0 this is all that I will say.")
    while position(journal) < until:
        for agent, peer in zip(agents, agents[1:] + agents[:1], strict=True):
            said = agent.express(f"@{peer.name} could you look at the changelog?", force=True)
            peer.catch()
            peer.express("It looks right.", reply=said.activity.id, force=True)


async def build(path, events):
    """What is rare comes first, where a page that reads from the end has furthest to look."""
    with Journal(path, durability="normal") as journal, Square.build(journal, "A benchmark.") as square:
        async with Engine(journal) as engine:
            await engine.astart(refuse(), id="rare")
            await engine.arun(fan_out(events // 100), id="wide")
            await engine.arun(fan_out(events // 10), id="huge")
            await engine.arun(family(events // 200), id="family")
            await engine.arun(countdown(events // 200), id="rounds")
            await asyncio.gather(*(engine.astart(approval(n), id=f"ask-{n}") for n in range(events // 1000)))
            talk(journal, square, until=position(journal) + events // 10)
            await engine.arun(dictate(events // 10), id="streaming")
            for number in range(100):
                await engine.aschedule(f"yearly-{number}", chain(number), cron="0 3 29 2 *")
            await engine.arun(announce(), id="announce")
            while position(journal) < events:
                await asyncio.gather(
                    *(engine.arun(chain(n), labels={"customer": f"c{n % 50}"}) for n in range(AT_ONCE))
                )


def pages(path):
    with Engine(path, worker=False) as engine, engine.journal.read() as tx:
        histories = {id: flows.History.read(tx, flows.runs.find(tx, id)) for id in ("wide", "huge")}
        rounds = flows.runs.find(tx, "rounds").round
        children = len(flows.links.children(tx, "family"))
        print(f"{tx.position:,} events, {path.stat().st_size >> 20} MiB\n")
    yield "Runs", "runs", {}
    yield "Runs, far back", "runs", {"before": 1000}
    yield "Runs of a rare flow", "runs", {"flow": "refuse"}
    yield "Runs of a common flow with a rare status", "runs", {"flow": "chain", "status": "failed"}
    yield "Runs by label and time", "runs", {"label": "customer=c7", "since": "30d"}
    yield "Counting 1,000 runs to cancel", "bulk", {"change": "cancel", "flow": "approval"}
    yield "A small run", "run", {"id": "ask-0"}
    for id, history in histories.items():
        last = next(reversed(history.steps))
        size = f"{len(history.steps) - 1:,}"
        yield f"A fan-out of {size}", "run", {"id": id}
        yield f"Items of those {size}", "run", {"id": id, "within": last.partition(":")[0], "step": last}
    yield f"A run with {children:,} children", "run", {"id": "family"}
    yield "Its children by status", "run", {"id": "family", "status": "failed"}
    yield "A stream of 100,000 items", "run", {"id": "streaming"}
    yield f"The last of {rounds:,} rounds", "run", {"id": "rounds"}
    yield "A round in the middle", "run", {"id": "rounds", "round": rounds // 2}
    yield "Questions", "questions", {}
    yield "Questions of the run with children", "questions", {"run": "family"}
    yield "Workers", "workers", {}
    yield "100 schedules", "schedules", {}
    yield "Square", "square", {}
    yield "Square, one old activity", "square", {"at": 60}
    yield "Square, a rare speaker", "square", {"from": "rare"}
    yield "Journal", "journal", {}
    yield "Journal, a long stream", "journal", {"stream": "run/huge"}
    yield "Journal, a rare type", "journal", {"type": "flow.failed"}
    yield "Journal, a rare prefix", "journal", {"prefix": "run/rare"}
    yield "Journal, a rare type in a long stream", "journal", {"stream": "run/huge", "type": "flow.started"}


def fetch(url):
    """Return the milliseconds that a page took, and whether it says that more is to come."""
    began = time.perf_counter()
    with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
        is_busy = b"data-busy" in response.read()
    return 1000 * (time.perf_counter() - began), is_busy


def measure(root, listed):
    """Cold is the slowest response until the page is whole, and again is the median of those after it."""
    print("| Page | Cold, ms | Again, ms | Filled in after, ms |\n|---|--:|--:|--:|")
    slowest = 0
    for title, page, fields in listed:
        url, began = f"{root}{page}?{urlencode(fields)}", time.perf_counter()
        first, is_busy = fetch(url)
        filled = ""
        while is_busy:
            took, is_busy = fetch(url)
            first = max(first, took)
            filled = f"{1000 * (time.perf_counter() - began):,.0f}"
        again = statistics.median(fetch(url)[0] for _ in range(REPEATS))
        print(f"| {title} | {first:.0f} | {again:.0f} | {filled} |", flush=True)
        slowest = max(slowest, first, again)
    return slowest


def main(folder, events="1000000"):
    path = Path(folder, f"console-{events}.journal")
    if not (built := path.with_suffix(".built")).exists():
        if path.exists():
            sys.exit(f"{path} was left unfinished: remove it")
        path.parent.mkdir(parents=True, exist_ok=True)
        asyncio.run(build(path, int(events)))
        built.touch()
    listed = list(pages(path))
    command = [Path(sys.executable).with_name("journal"), "ui", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            root = server.stdout.readline().strip()
            fetch(f"{root}position")
            slowest = measure(root, listed)
        finally:
            server.terminate()
    print(f"\nThe slowest took {slowest:.0f} ms, and the limit is {LIMIT_MS}.")
    sys.exit(slowest >= LIMIT_MS)


if __name__ == "__main__":
    main(*sys.argv[1:])
