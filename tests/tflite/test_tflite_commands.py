"""The commands on .tflite files, and what they say of bad ones."""

import json
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from helpers import model_of, normal, saved
from tflite_files import ACTIVATIONS, Subgraph, assert_same, by_litert

import deploykit
from deploykit.errors import InputError
from deploykit.frontend.preparation import prepare_model
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.tflite import translation
from deploykit.frontend.tflite.operators.table import BUILT_IN
from deploykit.reference.interpreter import Interpreter


def classifier(batch=1):
    """An int8 convolution, a dense layer and a softmax, between floats."""
    g = Subgraph()
    x = g.input("float32", (batch, 5, 5, 2), name="serving_default_image:0")
    steps = g.add("QUANTIZE", [x], ("int8", 0.02, -3))
    filters = g.weights("int8", (4, 3, 3, 2), [0.002, 0.003, 0.001, 0.004], name="filters")
    options = {"strideH": 2, "strideW": 2, "fusedActivationFunction": ACTIVATIONS.RELU}
    y = g.add(
        "CONV_2D",
        [steps, filters, g.weights("int32", [4])],
        ("int8", 0.02, -128),
        "Conv2D",
        **options,
    )
    operands = y, g.weights("int8", (3, 36), 0.003), None
    y = g.add("FULLY_CONNECTED", operands, ("int8", 0.05, 7), "FullyConnected")
    y = g.add("SOFTMAX", [y], ("int8", 1 / 256, -128), "Softmax", beta=1.0)
    y = g.add("DEQUANTIZE", [y], "float32")
    g.returns(y)
    g.sign("serving_default", {"image": x}, {"scores": y})
    return g


def dense(dtype="float32"):
    """With int8, it is quantized by dynamic range."""
    g = Subgraph()
    y = g.input("float32", (4, 24))
    for _ in range(2):
        weights = (
            g.weights(dtype, (24, 24), 0.003, bound=127)
            if dtype == "int8"
            else g.weights(dtype, (24, 24))
        )
        y = g.add("FULLY_CONNECTED", [y, weights, None], "float32", "FullyConnected")
        y = g.add("SIN", [y], "float32")
    g.returns(y)
    return g


def test_a_quantized_model_verifies_to_the_bit_under_its_own_names(cli, tmp_path):
    path = classifier(batch=-1).save(tmp_path / "mots clés.TFLITE")
    outcome = cli("verify", path, "--profile", "armeb", "--json")
    result = json.loads(outcome.out)
    assert (outcome.status, result["reference"], result["unexercised"]) == (0, "LiteRT", [])
    assert result["inner_values"] > 0
    assert {check["output"]["name"] for check in result["checks"]} == {"scores"}
    assert {check["output"]["shape"][0] for check in result["checks"]} == {1, 2}
    assert {c["max_abs_error"] for check in result["checks"] for c in check["comparisons"]} == {0}


def test_a_bundle_runs_verifies_and_exports_with_the_files_operators(cli, tmp_path):
    graph = classifier(batch=-1)
    path = graph.save(tmp_path / "model.tflite")
    built = deploykit.build(path, profile="host", output="bundle", shapes={"image": (3, 5, 5, 2)})
    names = {name for kernel in built.kernels for name in kernel.nodes}
    assert names == {"QUANTIZE:0", "CONV_2D:1", "FULLY_CONNECTED:2", "SOFTMAX:3", "DEQUANTIZE:4"}
    (expected,) = by_litert(path, graph.feeds)[0].values()
    (image,) = graph.feeds.values()
    for name in ("image", "serving_default_image:0"):
        assert np.array_equal(deploykit.run("bundle", {name: image}).outputs["scores"], expected)
    verified = deploykit.verify("bundle")
    assert verified.passed and verified.reference == "LiteRT"
    assert deploykit.export("bundle", output="static", aot=True).library.exists()
    np.savez("weights.npz", filters=np.ones((4, 3, 3, 2), np.int8))
    outcome = cli("verify", "bundle", "--params", "weights.npz")
    assert outcome.status == 2 and "Build the model itself" in outcome.err


def test_a_dynamic_range_model_verifies(tmp_path):
    result = deploykit.verify(dense("int8").save(tmp_path / "model.tflite"), profile="host")
    assert result.passed and result.inner_values and not result.unexercised


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_wrong_translation_fails_though_every_side_of_ours_agrees(dtype, tmp_path, monkeypatch):
    """Neither float64 nor the rounding noise may excuse it, since both come from it."""
    monkeypatch.setitem(BUILT_IN, "SIN", lambda call: call[0].apply("Sin") * 1.002)
    result = deploykit.verify(dense(dtype).save(tmp_path / "model.tflite"), profile="host")
    assert (result.passed, result.fault) == (False, "compiler")
    assert "SIN:1" in result.diagnosis.kernel.nodes
    assert any("translation of operator 'SIN:1' differs" in note for note in result.notes)


def test_new_weights_reach_the_reference_too(tmp_path):
    graph = classifier()
    path = graph.save(tmp_path / "model.tflite")
    filters = graph.values("int8", (4, 3, 3, 2))
    np.savez(tmp_path / "new.npz", filters=filters)
    model = prepare_model(path, {}, tmp_path / "new.npz")
    before = by_litert(path, graph.feeds)[0]
    graph.model.buffers[1].data = filters.view(np.uint8).ravel()
    (expected,) = by_litert(graph.save(tmp_path / "changed.tflite"), graph.feeds)[0].values()
    assert not np.array_equal(expected, *before.values())
    assert_same(
        model.source.runtime.run({"image": graph.feeds["serving_default_image:0"]}),
        {"scores": expected},
    )
    assert any(np.array_equal(w, filters.transpose(0, 3, 1, 2)) for w in model.weights.values())


def test_a_signature_is_chosen_and_a_frozen_input_may_stay_in_the_file(cli, tmp_path):
    first = Subgraph()
    x = first.input("float32", [6])
    first.sign("encode", {"x": x}, {"y": first.add("NEG", [x], "float32")})
    second = first.subgraph()
    x, sizes = second.input("float32", [6]), second.input("int32", [2])
    y = second.add("RESHAPE", [x, sizes], "float32")
    second.sign("decode", {"x": x, "sizes": sizes}, {"rows": y})
    path = first.save(tmp_path / "two.tflite")
    assert "Did you mean 'decode'" in cli("verify", path, "-p", "host", "--signature", "decod").err
    np.savez("all.npz", x=normal(6), sizes=np.int32([2, 3]))
    np.savez("other.npz", x=normal(6), sizes=np.int32([3, 2]))
    flags = "--signature", "decode", "--const", "sizes=all.npz", "--inputs", "all.npz"
    assert cli("build", path, "-p", "host", "-o", "bundle", *flags).status == 0
    assert np.array_equal(
        deploykit.run("bundle", "all.npz").outputs["rows"], normal(6).reshape(2, 3)
    )
    assert deploykit.verify("bundle").reference == "LiteRT"
    outcome = cli("run", "bundle", "--inputs", "other.npz")
    assert outcome.status == 2 and "'sizes' was frozen by --const, to another value" in outcome.err


def test_an_onnx_models_inputs_may_hold_what_was_frozen(tmp_path):
    inputs = {"x": normal(3), "k": normal(3, seed=1)}
    path = saved(model_of("y = Mul(x, k)", inputs), tmp_path / "model.onnx")
    np.savez(file := tmp_path / "all.npz", **inputs)
    assert deploykit.verify(path, profile="host", inputs=file, constants={"k": file}).passed


def test_the_reference_runs_files_that_litert_is_wrong_about(tmp_path):
    g = Subgraph()
    x = g.input("float32", (1, 1, 1, 7), value=np.ones((1, 1, 1, 7)))
    options = {"radius": 2, "bias": 0.0, "alpha": 1.0, "beta": 1.0}
    g.add("LOCAL_RESPONSE_NORMALIZATION", [x], "float32", "LocalResponseNormalization", **options)
    g.model.operatorCodes[0].version = 9
    source = prepare_model(g.save(tmp_path / "model.tflite"), {}).source
    expected = source.runtime.run(g.feeds)
    assert np.allclose(*expected.values(), 1 / np.array([3, 4, 5, 5, 5, 4, 3]))
    assert_same(Interpreter(source.model).run(g.feeds), expected)
    assert "usual kernels" in source.runtime.notes[0] and "ran a copy" in source.runtime.notes[1]


def test_a_crash_of_litert_is_a_failure_of_the_reference(tmp_path):
    """Its softmax aborts once the sum of the exponentials reaches 512."""
    g = Subgraph()
    x = g.input("int8", (1, 600), 0.1, value=np.zeros((1, 600)))
    g.add("SOFTMAX", [x], ("int8", 1 / 256, -128), "Softmax", beta=1.0)
    source = prepare_model(g.save(tmp_path / "model.tflite"), {}).source
    with pytest.raises(ReferenceFailure, match="LiteRT crashed"):
        source.runtime.run(g.feeds)
    (probabilities,) = Interpreter(source.model).run(g.feeds).values()
    assert (probabilities == -128).all()


def test_unsupported_operators_are_all_named_at_once(cli, tmp_path):
    g = Subgraph()
    x = g.input("float32", [3])
    for kind in ("Mfcc", "FlexErf", "Mfcc", "SKIP_GRAM"):
        x = g.add(kind, [x], "float32")
    outcome = cli("build", g.save(tmp_path / "model.tflite"), "--profile", "host")
    assert outcome.status == 2
    for line in (
        "FlexErf (custom)",
        "Mfcc (custom): 'Mfcc:0' and 1 more",
        "SKIP_GRAM: 'SKIP_GRAM:3'",
    ):
        assert line in outcome.err


def test_a_damaged_file_is_refused_or_read_but_never_a_fault_of_ours(tmp_path):
    path = classifier().save(tmp_path / "model.tflite")
    content, random, refusals = path.read_bytes(), np.random.default_rng(0), 0
    variants = [content[:length] for length in range(0, len(content), 97)]
    for position in random.integers(0, len(content) // 4, 150) * 4:
        word = struct.pack("<i", random.choice([-1, 0, 1, 7, 1000, 2**31 - 1]))
        variants.append(content[:position] + word + content[position + 4 :])
    for variant in variants:
        path.write_bytes(variant)
        try:
            prepare_model(path, {})
        except InputError as error:
            assert error.message.startswith(str(path))
            refusals += 1
    assert refusals > len(variants) // 3


def test_subgraphs_that_call_themselves_or_multiply_are_refused(tmp_path, monkeypatch):
    def calling(callees):
        g = main = Subgraph()
        for callee in callees:
            x = g.input("float32", [1])
            for _ in range(2):
                options = {"name": "f", "decompositionSubgraphIndex": callee}
                x = g.add("STABLEHLO_COMPOSITE", [x], "float32", "StableHLOComposite", **options)
            g.returns(x)
            g = g.subgraph()
        g.add("NEG", [g.input("float32", [1])], "float32")
        return main.save(tmp_path / "model.tflite")

    with pytest.raises(InputError, match="more than 16 deep"):
        prepare_model(calling([0]), {})
    monkeypatch.setattr(translation, "MAX_NODES", 500)
    with pytest.raises(InputError, match="more than 500 nodes"):
        prepare_model(calling(range(1, 12)), {})


def test_without_litert_the_error_says_how_to_install_it(tmp_path):
    program = "import sys; sys.modules['ai_edge_litert'] = None; import deploykit.__main__"
    arguments = "params", "show", classifier().save(tmp_path / "model.tflite")
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 2 and "pip install '.[tflite]'" in done.stderr


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("model.pkl", pickle.dumps(Trap()), "skl2onnx.to_onnx"),
        ("pickle.onnx", pickle.dumps(Trap()), "never loads"),
        ("model.PT", {"model/data.pkl": pickle.dumps(Trap())}, "torch.onnx.export(model"),
        ("model.bin", {"model/data.pkl": pickle.dumps(Trap())}, "torch.onnx.export(model"),
        ("model.pt2", {"model/archive_format": b"pt2"}, "torch.export.load('model.pt2')"),
        ("model.keras", {"model.weights.h5": b""}, "from_keras_model"),
        ("model.h5", b"\x89HDF\r\n\x1a\n", "load_model('model.h5')"),
        ("model.pte", b"\0\0\0\0ET12", "ExecuTorch"),
        ("model.ort", b"\0\0\0\0ORTM", "the .onnx file that it was made from"),
        ("hands.task", {"hand.tflite": b""}, "extractall"),
        ("saved/saved_model.pb", b"\x08\x01", "from_saved_model('saved')"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_other_frameworks_are_recognised_and_never_loaded(
    name, content, advice, cli, tmp_path
):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    if isinstance(content, dict):
        with zipfile.ZipFile(path, "w") as archive:
            for member, data in content.items():
                archive.writestr(member, data)
    else:
        path.write_bytes(content)
    for command in ("build", "verify", "bench"):
        outcome = cli(command, name.partition("/")[0], "--profile", "host")
        assert outcome.status == 2 and advice in outcome.err
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("name", ["kws_int8", "kws_hybrid", "okay_nabu", "dtln_int8"])
def test_published_models_verify(name, shared_model):
    result = deploykit.verify(shared_model(f"tflite/{name}.tflite"), profile="armeb")
    assert result.passed and result.reference == "LiteRT"
