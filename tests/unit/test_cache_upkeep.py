"""What the cache command shows and removes, and what goes by itself."""

import json
import os
import threading
import time

import pytest

import deploykit
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.files import replacing
from deploykit.support.sizes import parse_size


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path / "my cache é"))
    return tmp_path / "my cache é"


def age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def entry(kind, target, size, days=0):
    def make(scratch):
        (scratch / "made").write_bytes(bytes(size))
        return scratch / "made"

    path = ensure_cached(cache_path(kind, f"{target}-{content_key(size)}", "file"), make)
    age(path.parent, days)
    return path


def test_show_sums_by_target_and_kind(cli):
    assert "is empty" in cli("cache", "show").out
    entry("products", "mips", 1000), entry("products", "mips", 500), entry("objects", "armeb", 30)
    shown = json.loads(cli("cache", "show", "--json").out)
    assert shown["bytes"] == 1530
    assert shown["contents"] == [
        {"target": "armeb", "kind": "objects", "entries": 1, "bytes": 30},
        {"target": "mips", "kind": "products", "entries": 2, "bytes": 1500},
    ]
    assert "agents" in cli("cache", "show").out


def test_prune_removes_the_old_and_then_the_least_recently_used(cli):
    paths = [entry("products", "mips", 1000 + days, days) for days in (40, 3, 2, 1)]
    assert deploykit.cache_prune().freed_bytes == 1040
    assert ensure_cached(paths[1], None) == paths[1]
    assert cli("cache", "prune", "--max", "2k").status == 0
    assert [path.exists() for path in paths] == [False, True, False, True]
    refused = cli("cache", "prune", "--max", "lots")
    assert (refused.status, "not a size" in refused.err) == (2, True)


def test_clear_leaves_files_that_are_not_ours(root):
    ours = entry("objects", "mips", 10)
    others = [root / "notes.txt", root / "objects/mine.o"]
    for path in others:
        path.write_text("keep")
    assert deploykit.cache_clear().bytes == 0
    assert [path.exists() for path in (ours, *others)] == [False, True, True]


def test_clear_waits_for_a_build():
    clearing = threading.Thread(target=deploykit.cache_clear)

    def make(scratch):
        clearing.start()
        clearing.join(0.1)
        assert clearing.is_alive()
        (scratch / "made").write_text("whole")
        return scratch / "made"

    path = ensure_cached(cache_path("products", content_key(), "file"), make)
    clearing.join()
    assert not path.exists()


def test_old_entries_and_leftovers_go_by_themselves(root):
    used, old = entry("products", "mips", 1), entry("products", "mips", 2, days=31)
    leftovers = [used.with_name("other.build"), used.with_name(".x.0123abcd.part")]
    for folder in leftovers:
        folder.mkdir()
    age(root / "deploykit.lock", 2)
    ensure_cached(used, None)
    assert [path.exists() for path in (used, old, *leftovers)] == [True, False, False, False]


def test_a_killed_command_s_draft_goes_and_a_live_one_stays(tmp_path):
    (tmp_path / ".out.0123abcd.part").mkdir()
    with replacing(tmp_path / "out") as live:
        live.write_text("second")
        with replacing(tmp_path / "out") as draft:
            draft.write_text("first")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "second")]


def test_sizes():
    texts = ("0", "512K", "64m", "1.5 GiB", 100)
    assert [parse_size(text, "--max") for text in texts] == [0, 2**19, 2**26, 3 * 2**29, 100]
