"""Reading a pipeline file: its mistakes, cutting, TFLite inside, and what `inspect` suggests."""

import numpy as np
import onnx
import published_steps as published
import pytest
from helpers import model_of, normal, saved
from pipeline_files import image_input, random_frame, tiny_detector, write_pipeline
from published_steps import assert_same_detections, fitted, suppressed
from tflite_files import Subgraph

import deploykit
from deploykit.errors import InputError
from deploykit.frontend.preparation import prepare_model
from deploykit.reference.onnx_runtimes import Reference

GOOD = """\
version: 1
model: m.onnx
inputs:
  x:
    image: {format: nv12, width: 50, height: 40}
    std: 255
outputs:
  y: {decode: yolov8, min_score: 0.25}
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "p.yaml:1: format 2 is newer"),
        ("m.onnx", "p.yaml", "p.yaml:2: the model must be an ONNX or TFLite file"),
        ("m.onnx", "gone.onnx", "gone.onnx"),
        ("  x:", "  X:", "p.yaml:4: inputs.X: the model has no input 'X'\nDid you mean 'x'?"),
        ("width: 50", "width: 51", "p.yaml:5: .* an even width and height"),
        ("std: 255", "std: [58, 57]", "'std' has 2 numbers, for 3 channels"),
        ("std: 255", "std: 0.229", "Multiply both by 255"),
        ("std: 255", "std: 0", "p.yaml:6: .* greater than 0"),
        ("std: 255", "channels: gray", "and gray has 1 channel"),
        ("std: 255", "size: {width: 64, height: 64}", "'size' differs"),
        ("  y:", "  z:", "no value 'z'"),
        ("yolov8", "yolo8", "p.yaml:8: there is no decoder 'yolo8'\nDid you mean 'yolov8'?"),
        ("yolov8", "classes", "'decode: classes' takes no 'min_score'"),
        ("yolov8", "yunet", "Name them in order with 'values'"),
        ("0.25", "25", "less than 1"),
        ("0.25", "0,25", "'25' is blank"),
        ("0.25", "0.25, names: [cat]", "'names' has 1, for 2 classes"),
    ],
)
def test_a_mistake_is_named(old, new, message, tmp_path):
    tiny_detector(tmp_path / "m.onnx")
    (path := tmp_path / "p.yaml").write_text(GOOD.replace(old, new))
    with pytest.raises(InputError, match=message):
        prepare_model(path, {})


def test_a_leading_zero_makes_no_octal_number(tmp_path):
    tiny_detector(tmp_path / "m.onnx")
    (path := tmp_path / "p.yaml").write_text(GOOD.replace("width: 50", "width: 050"))
    assert prepare_model(path, {}).graph.steps.frames["x"].width == 50


def test_no_output_takes_the_place_of_a_file_that_it_names(cli, tmp_path):
    before = tiny_detector(tmp_path / "m.onnx").read_bytes()
    (tmp_path / "p.yaml").write_text(GOOD)
    outcome = cli("inspect", "p.yaml", "--html", "m.onnx")
    assert outcome.status == 2 and "a file that the pipeline names" in outcome.err
    assert (tmp_path / "m.onnx").read_bytes() == before


def test_a_model_carries_its_steps_and_a_file_can_name_it_again(tmp_path):
    tiny_detector(tmp_path / "m.onnx")
    (path := tmp_path / "p.yaml").write_text(GOOD)
    first = prepare_model(path, {})
    carrier = saved(first.pipeline.embedded_in(first.pipeline.network), tmp_path / "carrier.onnx")
    assert str(tmp_path).encode() not in carrier.read_bytes()
    (tmp_path / "other").mkdir()
    (again := tmp_path / "other/p.yaml").write_text(first.pipeline.text_for(carrier, again.parent))
    assert prepare_model(carrier, {}).graph == prepare_model(again, {}).graph == first.graph


def test_an_unknown_operator_at_the_end_is_cut_off_as_advised(tmp_path):
    x = normal(1, 4)
    model = model_of('"460" = Mul(x, w) y = vendor.Pick("460")', {"x": x}, w=normal(4))
    with pytest.raises(InputError, match=r'model: THE_MODEL\n  outputs: \["460"\]') as refusal:
        deploykit.build(saved(model, tmp_path / "m.onnx"), profile="host", output=tmp_path / "b")
    advice = refusal.value.hint.splitlines()[1:3]
    for text in (
        "\n".join(advice).replace("THE_MODEL", "m.onnx"),
        "model: m.onnx\noutputs: {460: {}}",
    ):
        (path := tmp_path / "p.yaml").write_text(text)
        outputs = Reference(prepare_model(path, {}).source, ["460"]).run({"x": x})
        np.testing.assert_array_equal(outputs["460"], x * normal(4))


def test_an_int8_tflite_model_is_cut_and_verified_against_litert(tmp_path):
    """Its boxes are fractions of the image, which the pipeline finds out."""
    graph = Subgraph()
    pixels = graph.input("int8", [1, 32, 32, 3], 1 / 255, -128, name="x")
    filters, bias = (
        graph.weights("int8", [5, 8, 8, 3], 0.003),
        graph.constant([0] * 5, scale=0.003 / 255),
    )
    steps = {"strideW": 8, "strideH": 8, "dilationWFactor": 1, "dilationHFactor": 1}
    sums = graph.add("CONV_2D", [pixels, filters, bias], ("int8", 0.05, 0), "Conv2D", **steps)
    shares = graph.add("LOGISTIC", [sums], ("int8", 1 / 256, -128))
    codes = graph.add("RESHAPE", [shares, [1, 16, 5]], ("int8", 1 / 256, -128))
    table = graph.add("DEQUANTIZE", [codes], graph.tensor("float32", [1, 16, 5], name="table"))
    graph.returns(graph.add("Vendor_PostProcess", [table], "float32"))
    model = graph.save(tmp_path / "m.tflite")
    with pytest.raises(InputError, match=r'outputs: \["table"\]'):
        prepare_model(model, {})

    settings = image_input("yuyv", 46, 31)
    path = write_pipeline(
        tmp_path / "p.yaml",
        model,
        {"x": settings},
        {"table": {"decode": "yolov8", "min_score": 0.01}},
    )
    result = deploykit.verify(path, profile="mips", aot=True)
    assert result.passed and result.reference == "LiteRT" and not result.unexercised

    frame = random_frame(settings)
    picture, back = fitted(frame, settings, (32, 32))
    bare = prepare_model(write_pipeline(tmp_path / "cut.yaml", model, outputs=["table"]), {})
    rows = bare.source.runtime.run({"x": (picture[None] - 128).astype(np.int8)})["table"]
    expected = suppressed(published.yolov8(rows.transpose(0, 2, 1), 32), 0.01, 0.45)
    assert expected
    assert_same_detections(prepare_model(path, {}).source.runtime.run({"x": frame}), expected, back)

    write_pipeline(path, model, {"x": settings | {"mean": 0}}, ["table"])
    with pytest.raises(InputError, match="give values from 0 to 255, and the model's int8 input"):
        prepare_model(path, {})


def test_inspect_suggests_a_file_that_works(cli, tmp_path):
    model = onnx.load(tiny_detector(tmp_path / "m.onnx"))
    assert deploykit.inspect(tmp_path / "m.onnx").pipeline is None
    onnx.helper.set_model_props(model, {"task": "detect", "names": "{0: 'no', 1: 'a: b'}"})
    text = cli("inspect", saved(model, tmp_path / "m.onnx")).out.partition("to answers:\n")[2]
    (tmp_path / "p.yaml").write_text(text)
    result = deploykit.inspect(tmp_path / "p.yaml")
    assert [(each.name, each.shape) for each in result.inputs] == [("x", (720, 640))]
    assert [each.name for each in result.outputs] == ["boxes", "scores", "classes"]
    settings = prepare_model(tmp_path / "p.yaml", {}).pipeline.file.settings
    assert settings.inputs["x"].std == [255] and settings.outputs["y"].names == ["no", "a: b"]
