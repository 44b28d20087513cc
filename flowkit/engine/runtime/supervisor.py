"""The program that stands between a worker and one of its steps' processes. It is run by its path.

It forks the step's process, and waits until that ends or the worker closes the control socket, as a worker
that dies does. Then it kills the process and all that it started, and writes the exit code to that socket. It
runs no code of the user's, so nothing that a step does, such as holding the GIL, can keep it from that.

On Linux it adopts orphans, and so finds even those that have left the process group. Elsewhere it kills
the group alone.
"""

import ctypes
import os
import select
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_LOOK_SECONDS = 0.5


def main() -> None:
    worker, control_socket, channel = map(int, sys.argv[1:4])
    server, *search_path = sys.argv[4:]
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.pthread_sigmask(signal.SIG_SETMASK, _STOP_SIGNALS)  # A service manager signals every process.
    if step := os.fork():
        os.close(channel)
        code = _wait(step, worker, control_socket)
        code = _kill_all(step, code)
        with suppress(OSError):
            os.write(control_socket, str(code).encode())
        os._exit(0)
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # In case the supervisor itself is killed.
    with suppress(OSError):  # When memory runs out, the kernel should choose this over the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.close(control_socket)
    os.set_inheritable(channel, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    sys.path[:] = search_path
    import_module(server).serve(channel)


def _wait(step: int, worker: int, control_socket: int) -> int | None:
    """Return the exit code of the step's process, or nothing if the worker lets go first."""
    heard, hear = os.pipe()
    os.set_blocking(hear, False)
    signal.set_wakeup_fd(hear, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    os.dup2(control_socket, 0)  # `select` takes only low numbers, and this one is the worker's.
    while os.getppid() == worker:  # A fork of a dead worker may still hold the socket.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == step:
                return os.waitstatus_to_exitcode(ended[1])
        ready = select.select([0, heard], [], [], _LOOK_SECONDS)[0]
        if 0 in ready:
            break
        if ready:
            os.read(heard, 4096)
    return None


def _kill_all(step: int, code: int | None) -> int | None:
    with suppress(OSError):
        os.killpg(step, signal.SIGKILL)
    if code is None:
        os.kill(step, signal.SIGKILL)  # It may not have made its group yet.
        code = os.waitstatus_to_exitcode(os.waitpid(step, 0)[1])
    while killed := [child for child in _children() if _kill(child)]:
        for child in killed:
            os.waitpid(child, 0)  # Its own children are now ours.
    return code


def _kill(process: int) -> bool:
    with suppress(PermissionError):  # It runs as another user.
        os.kill(process, signal.SIGKILL)
        return True
    return False


def _children() -> list[int]:
    children = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(folder.name))
    return children


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    main()
