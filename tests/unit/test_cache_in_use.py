"""What a running command has taken from the cache outlasts every kind of pruning."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import model_of, saved

import deploykit
from deploykit.support.cache import (
    cache_folder,
    cache_path,
    cache_root,
    content_key,
    ensure_cached,
    running_command,
)
from deploykit.support.cache_claims import claimed_folders
from deploykit.support.isolation import isolated


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(name):
    def make(scratch):
        (scratch / "made").write_text(name)
        return scratch / "made"

    return ensure_cached(cache_path("products", content_key(name), "file"), make)


def tidy_a_month_later():
    for path in [*cache_root().glob("products/*"), cache_root() / "deploykit.lock"]:
        os.utime(path, (0, 0))
    entry("another")


@pytest.mark.parametrize(
    "prune", [deploykit.cache_clear, lambda: deploykit.cache_prune(max=0), tidy_a_month_later]
)
def test_claims_last_as_long_as_the_command(root, prune):
    found, unused = entry("found"), entry("unused")
    with running_command():
        with running_command():
            needed = [entry("found"), entry("built"), isolated(lambda: entry("forked"))]
        prune()
        assert [path.read_text() for path in needed] == ["found", "built", "forked"]
        assert not unused.exists()
    prune()
    assert not found.exists()


def test_another_process_s_claims_last_until_it_is_killed(root, cli):
    script = (
        "from deploykit.support.cache import *\n"
        "with running_command():\n"
        "    print(cache_path('products', content_key('needed'), 'file'), flush=True); input()"
    )
    path = entry("needed")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as command:
        assert command.stdout.readline().strip() == str(path)
        assert "Running commands still need" in cli("cache", "clear").out
        assert path.exists()
        command.kill()
    assert deploykit.cache_clear().freed_bytes == 6
    assert not list(root.glob("claims/*"))


def test_whole_folders_can_be_claimed(root):
    with running_command():
        files = [cache_folder("zig") / "o/libc.a", cache_folder("weights") / "a.weights"]
        for file in files:
            file.parent.mkdir(parents=True)
            file.write_text("kept")
        assert deploykit.cache_clear().in_use_bytes == 8
    assert deploykit.cache_clear().freed_bytes == 8


def test_a_served_device_starts_again_after_the_cache_is_cleared(tmp_path, monkeypatch):
    inputs = {"x": np.float32([-1, 2])}
    model = saved(model_of("y = Relu(x)", inputs), tmp_path / "model.onnx")
    shared, own = cache_root(), tmp_path / "cache"
    with running_command():
        built = deploykit.build(model, profile="host", output=tmp_path / "bundle", inputs=inputs)
        # So that it is copied, and not built again.
        deploykit.build(profile="host")
        wanted = [*shared.glob("llvm/*"), *claimed_folders(shared) - {shared / "zig"}]
        for folder in wanted:
            if folder.parent.name in ("llvm", "products") and folder.is_dir():
                shutil.copytree(folder, own / folder.relative_to(shared), dirs_exist_ok=True)
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(own))
    with deploykit.serve(profile="host", port=0) as service:
        assert deploykit.cache_clear().in_use_bytes
        assert list(own.glob("products/*/deploykit-agent"))
        for _ in range(2):
            with deploykit.load(built.bundle, device=service.device) as loaded:
                assert loaded.run(inputs)["y"].tolist() == [0, 2]
    assert deploykit.cache_clear().bytes == 0


def test_verbs_can_be_sent_to_other_processes():
    assert pickle.loads(pickle.dumps(deploykit.cache_show)) is deploykit.cache_show
