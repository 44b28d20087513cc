"""A release that is killed while it waits for review, gets its answers while nothing runs, and ships once.

Everything here is a real process, started with the command that is shown. The flow is in release.py.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
FOLDER = Path(sys.argv[1] if len(sys.argv) > 1 else "demo-output").resolve()
COMMANDS = Path(sys.executable).parent
JOURNAL = "release.journal"
MARK = ".made-by-the-demo"

# The demo's participants are scripts, so they must not pass for the agent whose shell this may be.
SESSIONS = ("CLAUDE", "CODEX", "OPENCODE", "PI_", "PASEO", "SQUARE_", "FLOWKIT_")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(SESSIONS)} | {
    "PATH": f"{COMMANDS}{os.pathsep}{os.environ['PATH']}",
    "SQUARE_LOCATION": JOURNAL,
    "FLOWKIT_JOURNAL": JOURNAL,
}


def tell(text: str) -> None:
    print(f"\n== {text}", flush=True)


def run(*argv: str, input: str = "", shown: bool = True) -> str:
    output = subprocess.run(
        argv, cwd=FOLDER, env=ENVIRONMENT, input=input, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    if shown:
        print(
            f"$ {shlex.join(argv)}",
            *(f"  {line}" for line in output.splitlines() if line),
            sep="\n",
            flush=True,
        )
    return output


def start_release() -> subprocess.Popen[bytes]:
    print("$ python release.py 1.0", flush=True)
    return subprocess.Popen([sys.executable, "release.py", "1.0"], cwd=FOLDER, env=ENVIRONMENT)


def kill_when(process: subprocess.Popen[bytes], condition) -> None:
    try:
        while not condition():
            if process.poll() is not None:
                sys.exit("the release ended before it could be killed")
            time.sleep(0.005)
    finally:
        process.kill()
        process.wait()
    print("  killed with SIGKILL", flush=True)


def work_done() -> Counter[str]:
    log = FOLDER / "work.log"
    return Counter(log.read_text().splitlines() if log.exists() else ())


def recorded_as_packed() -> set[str]:
    events = run("journal", "events", JOURNAL, "--json", "--type", "flow.step.completed", shown=False)
    return {f"pack {name}" for name in re.findall(r'"name":"([^"]+)","sha256"', events)}


def review(name: str, verdict: str) -> None:
    question = re.search(r"--reply (act/\d+)", run("square", "--as", name, "catch", "--now"))[1]
    run("square", "--as", name, "express", "--reply", question, verdict)


def main() -> None:
    if FOLDER.exists() and not (FOLDER / MARK).exists():
        sys.exit(f"{FOLDER} exists, and the demo did not make it: name another folder")
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    (FOLDER / MARK).touch()
    shutil.copy(EXAMPLES / "release.py", FOLDER)
    run("square", "build", input="We release Python's standard library today.", shown=False)
    for name in ("qa", "security"):
        run("square", "--as", name, "join", shown=False)

    tell("The flow checksums and compresses the standard library in parallel steps. We kill it partway.")
    kill_when(start_release(), lambda: len(work_done()) >= 60)
    finished = recorded_as_packed()
    print(f"  {len(finished)} steps had finished")

    tell("The same command resumes at once, and asks two reviewers in the square. We kill it while it waits.")
    began, before = time.monotonic(), work_done().total()
    process = start_release()
    while work_done().total() == before and process.poll() is None:
        time.sleep(0.005)
    print(f"  working again after {time.monotonic() - began:.2f} s")
    kill_when(process, lambda: "suspended" in run("flowkit", "list", shown=False))

    tell("Nothing is running. The reviewers catch their questions, and answer.")
    review("qa", "yes, the checksums match")
    review("security", "LGTM")

    tell("Run once more, it publishes and announces. Run again, it does nothing.")
    for _ in range(2):
        if start_release().wait():
            sys.exit("the release failed")
    run("square", "--as", "qa", "catch", "--now")

    tell("What really ran, by the steps' own log:")
    done = work_done()
    repeated = sum(done[step] > 1 for step in finished)
    print(
        f"  {len(done) - 1} files packed; of the {len(finished)} finished before the kill, "
        f"{repeated} ran twice"
    )
    print(f"  published {done['publish']} time")
    if not finished or repeated or done["publish"] != 1:
        sys.exit("that is wrong")
    run("journal", "doctor", JOURNAL)

    tell("Now be the reviewer yourself:")
    print(
        f"cd {shlex.quote(str(FOLDER))}",
        f'export PATH={shlex.quote(str(COMMANDS))}:"$PATH" SQUARE_LOCATION={JOURNAL}',
        "export SQUARE_PARTICIPANT_NAME=you",
        "square join",
        "python release.py 1.1 you &",
        "square catch --idle 1m",
        "# Paste the reply that it shows.",
        f"journal events {JOURNAL} | tail -n 20",
        sep="\n",
    )


if __name__ == "__main__":
    main()
