import os
import re
import shutil
import subprocess

import pytest
from helpers import COMMAND, model_of, normal, saved

from deploykit.compiler.pipeline import lower
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile

BODY = """
    a = Conv<pads=[1, 1, 1, 1]>(x, w) b = Relu(a) c = MaxPool<kernel_shape=[2, 2]>(b)
    d = GlobalAveragePool(c) e = Flatten(d) f = MatMul(e, m) y = Softmax(f) y2 = ArgMax(f)
"""


@pytest.mark.parametrize("target", ["armeb", "s390x-linux-gnu"])
def test_the_same_bundle_from_different_folders_and_runs(tmp_path, target):
    symbolic = [("x", 0, "batch"), ("x", 2, "height")]
    model = model_of(
        BODY,
        {"x": normal(1, 32, 16, 16)},
        symbolic=symbolic,
        w=normal(32, 32, 3, 3),
        m=normal(32, 9),
    )
    path, builds = saved(model, tmp_path / "net.onnx"), []
    folders = [tmp_path / "a", tmp_path / "somewhere else/é"]
    for seed, folder in enumerate(folders):
        folder.mkdir(parents=True)
        command = [*COMMAND, "build", "-p", target, shutil.copy(path, folder), "-o", "bundle"]
        environment = {**os.environ, "PYTHONHASHSEED": str(seed), "TMPDIR": str(folder)}
        builds.append(subprocess.Popen(command, cwd=folder, env=environment))
    assert [build.wait() for build in builds] == [0, 0]
    first, second = (
        {p.relative_to(f): p.read_bytes() for p in f.glob("bundle/**/*") if p.is_file()}
        for f in folders
    )
    assert len(first) == 10
    assert [name for name in first if first[name] != second[name]] == []


def test_kernels_that_take_several_sizes_are_the_same_every_time(tmp_path):
    """`--aot` compiles a bundle's graph again, and finds its inner values by the kernels' names."""
    layers = " ".join(f"c{i} = Conv(r{i}, w, b)  r{i + 1} = Relu(c{i})" for i in range(8))
    body = f"r0 = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x) {layers} y = Softmax(r8)"
    symbolic = [("x", 2, "height"), ("x", 3, "width")]
    weights = {"w": normal(4, 4, 3, 3), "b": normal(4)}
    model = model_of(body, {"x": normal(1, 4, 40, 40)}, symbolic=symbolic, **weights)
    graph = prepare_model(saved(model, tmp_path / "m.onnx"), {}).graph
    # They are all kept, so that none has the addresses of another.
    programs = [lower(graph, load_profile("host")) for _ in range(4)]
    (script,) = {program.module.script() for program in programs}
    assert re.findall(r"(\w+): T.int64, (\w+): T.int64", script) == [("height", "width")] * 10
