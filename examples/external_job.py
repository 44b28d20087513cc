"""A job that is a real detached process, and so outlives the worker that started it.

python external_job.py --leave    # starts the job and exits
python external_job.py            # finds the same job, and collects its result
"""

import fcntl
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from flowkit import Engine, ExternalJob
from flowkit.waits.external_job import Exited, Lost, Running

SIEVE = """
import math, os, sys
limit = int(sys.argv[1])
prime = bytearray([0, 0]) + bytearray([1]) * (limit - 2)
for n in range(2, math.isqrt(limit) + 1):
    if prime[n]:
        prime[n * n :: n] = bytes(len(range(n * n, limit, n)))
with open("partial", "w") as file:
    print(sum(prime), file=file)
os.rename("partial", "result")
"""

count_primes = ExternalJob(
    "count_primes",
    payload=int,
    handle=str,
    success=int,
    probe_every=0.1,
    probe_max=5,
    timeout=600,
    restarts=2,
)


def start(limit: int, key: str) -> str:
    """Start the process, unless an earlier try under this key already has."""
    folder = Path("jobs", key).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "alive").open("a") as alive, suppress(BlockingIOError):
        # The job inherits this lock, and so holds it for exactly as long as it lives.
        fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (folder / "result").exists():
            job = subprocess.Popen(
                [sys.executable, "-c", SIEVE, str(limit)],
                cwd=folder,
                stdout=subprocess.DEVNULL,
                pass_fds=[alive.fileno()],
                start_new_session=True,
            )
            (folder / "pid").write_text(str(job.pid))
    return str(folder)


def status(folder: str, key: str) -> Running | Exited | Lost:
    with Path(folder, "alive").open() as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Running()
    return Exited(0) if Path(folder, "result").exists() else Lost()


def collect(folder: str, key: str, exited: Exited) -> int:
    return int(Path(folder, "result").read_text())


def cancel(folder: str, key: str) -> None:
    if isinstance(status(folder, key), Running):
        with suppress(ProcessLookupError, FileNotFoundError):
            os.kill(int(Path(folder, "pid").read_text()), signal.SIGKILL)


if __name__ == "__main__":
    provider = count_primes.implement(start=start, status=status, collect=collect, cancel=cancel)
    with Engine("jobs.journal", implementations=provider) as engine:
        handle = engine.start(count_primes(1_000_000), id="primes")
        if "--leave" in sys.argv:
            for _ in handle.follow():
                if handle.info().round >= 2:  # The rounds after the launch are probes.
                    break
            print("the job has started: leaving it to run")
        else:
            print(f"there are {handle.result()} primes below 1000000")
