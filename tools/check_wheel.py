"""Build the wheel from the sdist, install it in a clean environment, and use it as a stranger would.

Run it with `make wheel`. It needs a package index.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
import venv
import zipfile
from pathlib import Path

from tools.harness.examples import script_of
from tools.harness.processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = [ROOT / name for name in ("journal", "projections", "flowkit", "square", "tools/journal_tools")]

FETCHER = """
from flowkit import action, step

@action
def fetch() -> None:
    step().http
"""
NEEDING = {
    "http": "flowkit run fetcher.py:fetch --journal app.journal",
    "mcp": "square --location team.square --as writer mcp-server",
    "postgres": "journal doctor postgresql://127.0.0.1/app",
    "ui": "journal ui app.journal",
}
"""For each extra, a command that cannot do without it."""


class Stranger:
    """A folder, a home and a virtual environment that know nothing of this repository."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        self._environment = {"HOME": str(folder), "PATH": str(folder / "venv" / "bin")}

    def install(self, command: str) -> None:
        """Run an installer, with the real environment since that says where the index is."""
        subprocess.run([*shlex.split(command), "--quiet"], cwd=self.folder, check=True)

    def start(self, command: str) -> subprocess.Popen[str]:
        """Start a command, with both of its outputs in one pipe."""
        return subprocess.Popen(
            shlex.split(command), cwd=self.folder, env=self._environment, text=True,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip

    def expect(self, command: str, words: str = "", *, fails: bool = False) -> str:
        """Run a command that must print some words, and return the rest of the last line that has them."""
        process = self.start(command)
        output, _ = process.communicate()
        require(bool(process.returncode) == fails and words in output, f"{command} gave:\n{output}")
        return output.rpartition(words)[2].partition("\n")[0] if words else ""


def require(holds: bool, fault: str) -> None:
    if not holds:
        sys.exit(f"the wheel is not right: {fault}")


def check_contents(wheel: Path) -> None:
    """It holds each file of the five packages, data included, and nothing else."""
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    wanted = {f"{source.name}/py.typed" for source in SOURCES} | {
        str(path.relative_to(source.parent))
        for source in SOURCES
        for path in source.rglob("*.*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    require(held == wanted, f"it lacks {sorted(wanted - held)}, and should not hold {sorted(held - wanted)}")


def check_readme(stranger: Stranger) -> None:
    """The README's examples run twice, and the three commands read what they leave."""
    (stranger.folder / "readme.py").write_text(script_of(ROOT / "README.md"))
    stranger.expect("python readme.py", "counting")
    stranger.expect("python readme.py")
    stranger.expect("flowkit --journal app.journal show job-1", "completed")
    stranger.expect("square --location team.square history", "Looks right.")
    stranger.expect("journal doctor app.journal", "is clean")
    for name in PROJECT["scripts"]:
        stranger.expect(f"{name} --version", PROJECT["version"])


def check_extras(stranger: Stranger) -> None:
    """Each missing extra names its packages, and the console works after the command that it gives."""
    (stranger.folder / "fetcher.py").write_text(FETCHER)
    advice = {}
    for extra, packages in PROJECT["optional-dependencies"].items():
        advice[extra] = stranger.expect(NEEDING[extra], f"needs the extra `{extra}`: run ", fails=True)
        require(set(packages) <= set(shlex.split(advice[extra])), f"{advice[extra]} lacks some of {packages}")
    stranger.install(advice["ui"])
    with stranger.start(NEEDING["ui"]) as console:
        try:
            assert console.stdout is not None
            address = console.stdout.readline().strip()
            require(address.startswith("http://"), f"the console said: {address}")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for page, words in (("runs", b"job-1"), ("static/console.css", b"{")):
                with direct.open(address + page, timeout=30) as response:
                    require(words in response.read(), f"the console's {page} lacks {words!r}")
        finally:
            console.terminate()


def main() -> None:
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # By default it builds the sdist, and the wheel from that.
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        [wheel] = (folder / "dist").glob("*.whl")
        check_contents(wheel)
        stranger = Stranger(folder)
        stranger.install(shlex.join([f"{folder}/venv/bin/python", "-m", "pip", "install", str(wheel)]))
        check_readme(stranger)
        check_extras(stranger)
    print(f"{wheel.name} installs and works")


if __name__ == "__main__":
    main()
