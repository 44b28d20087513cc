"""If one of these fails, a workspace store that someone has would no longer work. Mend the product."""

import hashlib
import stat
from datetime import timedelta

import pytest
from msgspec import Raw

from flowkit import Engine, Files, action, sweep
from flowkit.workspace import Tree, Workspace
from projections.flows.events import ResultCached

SNAPSHOT = "d14851f4b2b3d4494bd426cf780cdb6f04490673e771772ca8d1b8249b9a06d4"
OUTPUTS = "cceefb9b10421c3fa9ed1305c5cde33e670671e5ddb5884d8d5637021a1686e3"
BLOBS = [
    b"true",
    b'{"entries":{"bin":["folder",493,""],"bin/go":["link",0,"\\u00e9.sh"],"bin/\\u00e9.sh":["file",493,'
    b'"b5bea41b6c623f7c09f1bf24dcae58ebab3c0cdd90ad966bc43a45b44867e12b"]},"scope":{"rules":['
    b'{"exclude":[],"include":["bin"]},{"exclude":["bin/*.log"],"include":["bin/*"]},'
    b'{"exclude":[],"include":[]}]}}',
    b"HELLO",
    b'{"entries":{"site":["folder",493,""],"site/page.html":["file",420,'
    b'"3733cd977ff8eb18b987357e22ced99f46097f31ecb239e878ae63760e83e4d5"]},'
    b'"scope":{"rules":[{"exclude":[],"include":["site","site/**"]}]}}',
]
CACHE_STREAM = "cache/c9272bbd92a1801597c96f564ff0cf84"
EVIDENCE = (
    '{"reads":"dd6fa9e2374139498ead48699880d55035b688e4d28211bde2a7566dd959dca4",'
    f'"outputs":"{OUTPUTS}","deviations":[],"uncacheable":null}}'
)


@action(cache=True, files=Files(reads=["page.txt"], writes=[Tree("site")]))
def render() -> str:
    raise AssertionError("the stored output was not used")


@pytest.fixture
def root(tmp_path):
    stored = {f"blobs/{hashlib.sha256(blob).hexdigest()}": blob for blob in BLOBS}
    for name, data in {**stored, f"used/{SNAPSHOT}": b"", f"used/{OUTPUTS}": b""}.items():
        path = tmp_path / ".flowkit" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return tmp_path


def test_its_snapshot_is_restored_within_its_scope(root):
    (root / "bin").mkdir()
    for name in ("stray", "kept.log"):
        (root / "bin" / name).touch()
    Workspace(root).restore(SNAPSHOT)
    assert {path.name for path in (root / "bin").iterdir()} == {"go", "é.sh", "kept.log"}
    link = root / "bin" / "go"
    assert (str(link.readlink()), link.read_text()) == ("é.sh", "true")
    assert stat.S_IMODE(link.stat().st_mode) == 0o755


def test_its_cached_output_is_served(root):
    (root / "page.txt").write_text("hello")
    with Engine(":memory:", workspace=root) as engine:
        with engine.journal.write() as tx:
            tx.append(CACHE_STREAM, ResultCached("render", Raw('"rendered"'), Raw(EVIDENCE)))
        assert engine.run(render()) == "rendered"
    assert (root / "site" / "page.html").read_text() == "HELLO"


def test_a_sweep_keeps_what_is_marked_as_used(root):
    (root / ".flowkit" / "used" / OUTPUTS).unlink()
    with Engine(":memory:", worker=False) as engine:
        sweep(engine.journal, Workspace(root), unused_for=timedelta(days=1))
    assert {path.read_bytes() for path in (root / ".flowkit" / "blobs").iterdir()} == set(BLOBS[:2])
