import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deploykit.errors import ToolError
from deploykit.runtime.patches import PATCHES, Patch
from deploykit.runtime.sources import stage_sources
from deploykit.support.cache import ensure_cached
from deploykit.support.files import replacing
from deploykit.support.packages import package_folder


def test_parallel_callers_build_once(tmp_path):
    builds = []

    def make(scratch):
        builds.append(scratch)
        time.sleep(0.2)
        (scratch / "made").write_text("whole")
        return scratch / "made"

    with ThreadPoolExecutor(4) as pool:
        paths = pool.map(lambda _: ensure_cached(tmp_path / "entry", make), range(4))
        assert [path.read_text() for path in paths] == ["whole"] * 4
    assert len(builds) == 1


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "out") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def test_fixes_change_a_copy_and_not_the_wheel(tmp_path):
    stage_sources(tmp_path, PATCHES)
    for patch in PATCHES:
        assert patch.new in (tmp_path / "src/runtime" / patch.file).read_text()
        assert patch.new not in (package_folder("tvm") / "src/runtime" / patch.file).read_text()


def test_a_fix_that_does_not_fit_fails_loudly(tmp_path):
    with pytest.raises(ToolError, match=r"cannot apply the fix 'stale'.*timer\.cc"):
        stage_sources(tmp_path, [Patch("stale", "timer.cc", "no such text", "")])
