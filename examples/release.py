"""Release the standard library: pack it, ask the reviewers in the square, publish once, and say so.

    python release.py VERSION [REVIEWER...]

Kill it whenever you like, and run the same command again. `make demo` does.
"""

import hashlib
import lzma
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from flowkit import Engine, Node, action, compute, confirm, each, flow, gather
from square.flows import Said, ask_in_square, say

SOURCES = Path(sysconfig.get_path("stdlib"))


@dataclass
class Packed:
    name: str
    sha256: str
    size: int


def note(work: str) -> None:
    """Keep a log outside the journal, by which the demo can tell what really ran."""
    with Path("work.log").open("a") as log:
        print(work, file=log)


@action
def list_sources() -> list[str]:
    return sorted(path.name for path in SOURCES.glob("*.py"))


@action
def pack(name: str, version: str) -> Packed:
    note(f"pack {name}")
    source = (SOURCES / name).read_bytes()
    target = Path("staging", version, f"{name}.xz")
    target.parent.mkdir(parents=True, exist_ok=True)
    return Packed(name, hashlib.sha256(source).hexdigest(), target.write_bytes(lzma.compress(source)))


@action(tier="irreversible")
def publish(version: str, files: list[Packed]) -> str:
    note("publish")
    staged = Path("staging", version)
    (staged / "SHA256SUMS").write_text("".join(f"{file.sha256}  {file.name}\n" for file in files))
    return f"Version {version} is out, in {staged.rename(f'stdlib-{version}')}/."


def summary(files: list[Packed]) -> str:
    return f"{len(files)} files, {sum(file.size for file in files) // 1000} kB packed."


@flow
def release(version: str, reviewers: list[str]) -> Node[Said]:
    files = each(list_sources().output, lambda name: pack(name, version), concurrency=4)
    facts = compute(summary, files.output)
    verdicts = gather(
        ask_in_square("release", confirm(f"Publish {version}?", context=facts.output), to=[reviewer])
        for reviewer in reviewers
    )
    return verdicts.branch(
        all,
        then=say("release", publish(version, files.output).output, to=reviewers),
        otherwise=say("release", f"Version {version} is called off.", to=reviewers),
    )


if __name__ == "__main__":
    version, *reviewers = sys.argv[1:]
    with Engine("release.journal") as engine:
        said = engine.run(release(version, reviewers or ["qa", "security"]), id=f"release-{version}")
    print(f"  {said.activity.body}")
