"""Build the wheel from the sdist, and use it in clean environments: with no extra, and with each alone.

Run it with `make wheel`, where `PYTHON` names the interpreter. It needs a package index and PostgreSQL.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from contextlib import closing
from pathlib import Path

from tools.harness.examples import script_of
from tools.harness.postgres import Server
from tools.harness.processes import PATIENCE, ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = [ROOT / name for name in ("journal", "projections", "flowkit", "square", "tools/journal_tools")]

PROGRAMS = Path(__file__).with_name("programs")

NEEDING = {
    "http": "python use_http.py",
    "mcp": "square --location team.square --as writer mcp-server",
    "openai-agents": "python -c 'import flowkit.integrations.openai_agents'",
    "opentelemetry": "python use_opentelemetry.py",
    "postgres": "python use_postgres.py",
    "pydantic-ai": "python -c 'import flowkit.integrations.pydantic_ai'",
    "sqlalchemy": "python -c 'import flowkit.integrations.sqlalchemy'",
    "ui": "journal ui app.journal",
}
"""For each extra, a command that cannot do without it."""


class NewUser:
    """A folder, a home and a virtual environment that have the wheel and know nothing of this repository."""

    def __init__(self, folder: Path, python: str, wheel: Path) -> None:
        self.folder = folder
        self.environment = {"HOME": str(folder), "PATH": str(folder / "venv" / "bin")}
        shutil.copytree(PROGRAMS, folder)
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
        self.install(shlex.join([f"{folder}/venv/bin/python", "-m", "pip", "install", str(wheel)]))

    def install(self, command: str) -> None:
        """Run an installer, with the real environment since that says where the index is."""
        subprocess.run([*shlex.split(command), "--quiet", "--no-compile"], cwd=self.folder, check=True)

    def expect(self, command: str, words: str = "", *, fails: bool = False) -> str:
        """Run a command that must print `words`, or else nothing. Return what follows them on their line."""
        ran = subprocess.run(
            shlex.split(command), cwd=self.folder, env=self.environment, text=True, timeout=PATIENCE,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        as_expected = words in ran.stdout if words else not ran.stdout
        require(bool(ran.returncode) == fails and as_expected, f"{command} gave:\n{ran.stdout}")
        return ran.stdout.rpartition(words)[2].partition("\n")[0] if words else ""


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


def check_readme(user: NewUser) -> None:
    """The README's examples run twice, and the three commands read what they leave."""
    (user.folder / "readme.py").write_text(script_of(ROOT / "README.md"))
    user.expect("python readme.py", "counting")
    user.expect("python readme.py")
    user.expect("flowkit --journal app.journal show job-1", "completed")
    user.expect("square --location team.square history", "Looks right.")
    user.expect("journal doctor app.journal", "is clean")
    for name in PROJECT["scripts"]:
        user.expect(f"{name} --version", PROJECT["version"])


def check_extra(user: NewUser, extra: str) -> None:
    """The error for a missing extra gives a command, after which a program that uses the extra works."""
    advice = user.expect(NEEDING[extra], f"needs the extra `{extra}`: run ", fails=True)
    user.install(advice)
    user.expect(f"python use_{extra.replace('-', '_')}.py")


def main(python: str) -> None:
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name, closing(Server()) as server:
        folder = Path(name)
        # By default it builds the sdist, and the wheel from that.
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        [wheel] = (folder / "dist").glob("*.whl")
        check_contents(wheel)
        for extra in PROJECT["optional-dependencies"]:
            user = NewUser(folder / extra, python, wheel)
            check_readme(user)
            user.environment["FLOWKIT_JOURNAL"] = server.url
            check_extra(user, extra)
    print(f"{wheel.name} installs and works on {python}, alone and with each extra")


if __name__ == "__main__":
    main(sys.argv[1])
