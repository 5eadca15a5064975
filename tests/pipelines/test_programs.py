"""An exported pipeline is a C program from frames to boxes."""

import subprocess

import numpy as np
import published_steps as published
import pytest
from pipeline_files import image_input, random_frame, tiny_detector, write_pipeline
from published_steps import fitted, normalised, suppressed

import deploykit
from deploykit.compiler.backends.aot.plan import Plan, Port
from deploykit.package.c_names import argument_names
from deploykit.reference.onnx_runtimes import Reference

SETTINGS = image_input("nv12", 50, 40, std=255)
NAMES = ["cat", 'a "dog" */ %s']


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    (folder / "names.txt").write_text("\r\n".join(NAMES) + "\r\n", "utf-8-sig")
    outputs = {"y": {"decode": "yolov8", "names": "names.txt", "max_count": 4}}
    path = write_pipeline(
        folder / "p.yaml", tiny_detector(folder / "m.onnx"), {"x": SETTINGS}, outputs
    )
    return deploykit.build(path, profile="host", output=folder / "bundle").bundle


@pytest.mark.parametrize("aot", [True, False])
def test_the_example_reads_frames_and_prints_boxes(bundle, aot, tmp_path):
    export = deploykit.export(bundle, output=tmp_path / "out", aot=aot)
    folder, program = tmp_path / "out", tmp_path / "example"
    flags = ["-Wall", "-Wextra", "-Werror", "-Iinclude", "example/example.c", export.library]
    subprocess.run([folder / "bin/cc", *flags, "-lm", "-o", program], cwd=folder, check=True)
    frames = [random_frame(SETTINGS, seed) for seed in range(2)]
    command = [program] if aot else [program, folder / "bundle"]
    content = b"".join(frame.tobytes() for frame in frames)
    printed = subprocess.run(command, input=content, capture_output=True, check=True).stdout
    lines = iter(printed.decode().splitlines())
    for number, frame in enumerate(frames):
        picture, back = fitted(frame, SETTINGS, (32, 32))
        image = normalised(picture, SETTINGS).transpose(0, 3, 1, 2)
        table = Reference(bundle.parent / "m.onnx", ["y"]).run({"x": image})["y"]
        assert next(lines) == f"frame {number}"
        for box, score, label in suppressed(published.yolov8(table), 0.25, 0.45, 4):
            name, *numbers = next(lines).rsplit(" ", 5)
            assert name == NAMES[label]
            np.testing.assert_allclose(np.float64(numbers), [score, *back(box)[0]], atol=0.01)
    assert next(lines, None) is None
    short = subprocess.run(command, input=content[:-1], capture_output=True, check=False)
    assert short.returncode == 2 and b"frame 1 has 2999 of its 3000 bytes" in short.stderr
    if aot:
        header = export.header.read_text()
        assert "float* boxes," in header and "#define P_MODEL_X_WIDTH 50" in header
        assert "#define P_MODEL_OUTPUT0_COUNT P_MODEL_BOXES_COUNT" in header


def test_a_name_that_c_cannot_have_gives_way_to_the_position():
    names = ["Net/Out:0", "class", "758", "a.b", "a_b", "output0", "image_shape", "int64_t", "é"]
    outputs = [Port("output", n, name, "float32", (1,), 1, False) for n, name in enumerate(names)]
    plan = Plan(16, inputs=[Port("input", 0, "image", "uint8", (1,), 1, False)], outputs=outputs)
    expected = ["image", "net_out_0", *(f"output{n}" for n in range(1, len(names)))]
    assert list(argument_names(plan, "m").values()) == expected
