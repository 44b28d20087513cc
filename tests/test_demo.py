import sys

import pytest

from tools.harness.processes import ROOT, started


@pytest.mark.slow
def test_the_demo_tells_its_story_and_leaves_other_folders_alone(tmp_path):
    def demo(folder):
        with started(sys.executable, ROOT / "examples" / "demo.py", folder) as process:
            return process.communicate()[0], process.returncode

    story, status = demo(tmp_path / "demo")
    assert status == 0
    assert story.count("killed with SIGKILL") == 2
    for line in ("0 ran twice", "published 1 time", "Version 1.0 is out", "release.journal is clean"):
        assert line in story
    assert (tmp_path / "demo" / "stdlib-1.0" / "os.py.xz").exists()
    assert demo(tmp_path) == ("", 1)
