"""Drives fresh, pinned copies of the real agent hosts through every row of `table`.

python -m tools.hosts [HOST ...] [--runs N] [--only ROW] [--folder PATH]

Each host runs in namespaces of its own, with only loopback, a cleared environment, a temporary home and a
made-up key. So nothing can leave the machine, and when its run ends, so do its daemons. It needs Linux,
Node.js 22.19 or later, tmux, ip, bubblewrap and socat.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.hosts.recipes import RECIPES

ROOT = Path(__file__).parents[2]
_NEEDED = ("node", "npm", "tmux", "ip", "unshare", "bwrap", "socat", "git")
_RUN_SECONDS = 1500


def install(name, folder):
    package, place = RECIPES[name].package, folder / name
    stamp = place / "installed"
    if not stamp.exists() or stamp.read_text() != package:
        shutil.rmtree(place, ignore_errors=True)
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
        subprocess.run(["npm", "install", "--prefix", place, *options, package], check=True)
        stamp.write_text(package)
    return place


def drive(name, packages, rows):
    """Run one host's rows, and return whether all were right."""
    # The folders of the tools alone, so that no host that this machine already has is found first.
    path = os.pathsep.join(dict.fromkeys(str(Path(shutil.which(tool)).parent) for tool in _NEEDED))
    as_root = [] if os.getuid() == 0 else ["--map-current-user", "--keep-caps"]
    isolated = ["unshare", *as_root, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # Codex refuses a home under /tmp. The shell stays, to reap orphans.
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as home:
        table = [sys.executable, "-m", "tools.hosts.table", name, packages, home, *rows]
        inside = ["env", "-i", f"PATH={path}", "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", *table]
        return subprocess.run([*isolated, *inside], cwd=ROOT, timeout=_RUN_SECONDS).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("hosts", nargs="*", metavar="HOST", help=f"any of {', '.join(RECIPES)}")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--only", action="append", default=[], metavar="ROW")
    parser.add_argument("--folder", type=Path, default=Path("~/.cache/flowsquare-hosts").expanduser())
    options = parser.parse_args()
    if unknown := set(options.hosts) - RECIPES.keys():
        parser.error(f"there is no host {unknown.pop()}")
    if missing := [tool for tool in _NEEDED if not shutil.which(tool)]:
        parser.error(f"install {', '.join(missing)} first")
    node = subprocess.run(["node", "--version"], capture_output=True, text=True, check=True).stdout.strip()
    if tuple(map(int, node[1:].split(".")[:2])) < (22, 19):
        parser.error(f"Node.js is {node}: put 22.19 or later first on the PATH")
    places = {name: install(name, options.folder) for name in options.hosts or RECIPES}
    failed = [
        f"{name} in run {run}"
        for run in range(1, options.runs + 1)
        for name, place in places.items()
        if not drive(name, place, options.only)
    ]
    print(f"Wrong: {', '.join(failed)}." if failed else f"Every row was right, in {options.runs} run(s).")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
