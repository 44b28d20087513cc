"""What a measured process needs. It imports little, since start-up is among the things measured."""

import sys
import time

CHAIN_STEPS = 1000
CONCURRENT_FLOWS = 500
PARALLEL_STEPS = 1000
SIGNALS = 60
PAUSE_SECONDS = 0.05
FATAL_STEP = 50
SINGLE_APPENDS = 2000
BATCHES = 100
BATCH = 1000

_senders = []


def rate(count, work, expected):
    """Return how many things a second `work` does, once it has given the right result."""
    began = time.perf_counter()
    result = work()
    return checked_rate(count, began, result, expected)


async def arate(count, work, expected):
    began = time.perf_counter()
    result = await work()
    return checked_rate(count, began, result, expected)


def checked_rate(count, began, result, expected):
    elapsed = time.perf_counter() - began
    if result != expected:
        raise SystemExit(f"wrong result: {str(result)[:200]}")
    return count / elapsed


def signal_delay(module, location, run_once):
    """Return the median milliseconds from another process's signal to the step that follows the wait.

    `run_once(id, started)` starts a run that waits, calls `started`, and returns that run's delay.
    """
    import statistics
    import subprocess

    command = [sys.executable, "-m", module, "send_signals", location]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sender:
        sender.stdout.readline()
        ids = [f"signal-{index}" for index in range(SIGNALS)]
        delays = [run_once(id, lambda id=id: print(id, file=sender.stdin, flush=True)) for id in ids]
    return statistics.median(delays) * 1000


def each_waiting_run():
    """In the sender: yield each run's id, once it has had time to reach its wait."""
    print("ready", flush=True)
    for line in sys.stdin:
        time.sleep(PAUSE_SECONDS)
        yield line.strip()


def while_sending(module, location, result):
    """Return the `result` of a conversation, to which another process sends the messages."""
    import subprocess

    command = [sys.executable, "-m", module, "send_messages", location]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as sender:
        _senders.append(sender)
        return result()


def delay_of_turn(sent):
    """In the step that follows a message: return its delay, and let the sender know that it has come."""
    delay = time.monotonic() - sent
    print(file=_senders[-1].stdin, flush=True)
    return delay


def each_turn():
    """In the sender: yield whenever the conversation has had time to reach its next wait."""
    for turn in range(SIGNALS):
        time.sleep(PAUSE_SECONDS)
        yield turn
        sys.stdin.readline()


def main(trials):
    """Run the trial that the command line names, and print its figure."""
    name, *arguments = sys.argv[1:]
    result = trials[name](*arguments)
    if hasattr(result, "__await__"):
        import asyncio

        result = asyncio.run(result)
    if result is not None:
        print(result, flush=True)
