import shutil
import sys

import pytest

from tools.harness.processes import PATIENCE, ROOT, started


def example(name, *arguments, **options):
    with started(sys.executable, ROOT / "examples" / name, *arguments, **options) as process:
        output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    return output.splitlines()


@pytest.mark.slow
def test_the_build_repeats_only_what_changed_and_restores_the_rest(tmp_path):
    assert example("incremental_build.py", tmp_path) == [
        "render: 3 ran, 0 from the cache",
        "write_index: 1 ran, 0 from the cache",
    ]
    (tmp_path / "pages/cache.txt").write_bytes("\ufeffThe cache\r\n\r\nNew & <better>.\r\n".encode())
    shutil.rmtree(tmp_path / "site")
    assert example("incremental_build.py", tmp_path) == [
        "render: 1 ran, 2 from the cache",
        "write_index: 0 ran, 1 from the cache",
    ]
    assert "<p>New &amp; &lt;better&gt;.</p>" in (tmp_path / "site/pages/cache.html").read_text()
    assert len(list((tmp_path / "site").rglob("*.html"))) == 4


@pytest.mark.parametrize(
    ("answer", "tools", "ending"),
    [
        ("yes", ["tool: refund A-18 under the key refund-A-18"], "Refunded 42.00."),
        ("no", [], "The refund was declined."),
    ],
)
@pytest.mark.slow
def test_the_agent_stops_for_an_answer_and_repeats_nothing(tmp_path, answer, tools, ending):
    *work, question = example("agent_loop.py", cwd=tmp_path)
    assert [line.partition(":")[0] for line in work] == ["model", "tool", "tool", "tool", "model"]
    assert question.startswith("Refund 42.00 for A-18?")
    assert example("agent_loop.py", answer, cwd=tmp_path) == [
        *tools,
        "model: reading 7 messages",
        f"A-18 was a double charge. {ending}",
    ]
