"""MediaPipe's custom operators: the translation, its stand-in for LiteRT, and XNNPACK's kernels."""

import itertools
import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from tflite_files import ACTIVATIONS, Subgraph, assert_same, by_litert

import deploykit
from deploykit.errors import InputError
from deploykit.frontend.preparation import prepare_model
from deploykit.frontend.tflite.operators.table import CUSTOM
from deploykit.reference.interpreter import Interpreter

SAME, VALID = 1, 2


def options(*fields):
    return {"customOptions": list(struct.pack(f"<{len(fields)}i", *fields))}


def transposed(g, x, padding, kernel, strides, result="float32"):
    operands = x, g.weights("float32", (3, *kernel, 2)), g.weights("float32", [3])
    extra = options(padding, *strides[::-1])
    return g.add("Convolution2DTransposeBias", operands, result, extra=extra)


def pool_options(padding, kernel, strides, activation=0):
    return options(padding, *strides[::-1], *kernel[::-1], activation, 0, 0, 0, 0)


def encoder_and_decoder():
    """XNNPACK needs the file to give every shape, and keeps the indices in a form of its own."""
    g = Subgraph()
    x, extra = g.input("float32", (1, 6, 4, 2)), pool_options(VALID, (3, 2), (3, 2))
    small = [g.tensor("float32", (1, 2, 2, 2)) for _ in range(2)]
    g.add("MaxPoolingWithArgmax2D", [x], small, extra=extra)
    restored = g.add("MaxUnpooling2D", small, g.tensor("float32", (1, 6, 4, 2)), extra=extra)
    results = [
        transposed(g, restored, padding, kernel, (2, 2), g.tensor("float32", (1, *size, 3)))
        for padding, kernel, size in [(SAME, (4, 4), (12, 8)), (VALID, (3, 2), (13, 8))]
    ]
    g.returns(small[0], restored, *results)
    return g


def both_ways(graph, folder):
    source = prepare_model(graph.save(folder / "model.tflite"), {}).source
    return Interpreter(source.model).run(graph.feeds), source.runtime.run(graph.feeds)


def test_both_give_what_xnnpack_does(tmp_path):
    graph = encoder_and_decoder()
    translated, reference = both_ways(graph, tmp_path)
    (expected,) = by_litert(tmp_path / "model.tflite", graph.feeds, kernels=OpResolverType.BUILTIN)
    assert_same(translated, expected)
    assert_same(reference, expected)


def test_an_index_counts_along_its_window_and_the_first_of_equals_wins(tmp_path):
    g = Subgraph()
    image = np.reshape([[-4, -3, -9], [-3, -8, -2], [-7, -5, -6]], (1, 3, 3, 1))
    x, extra = g.input("float32", image.shape, value=image), pool_options(SAME, (2, 2), (2, 2))
    g.add("MaxPoolingWithArgmax2D", [x], ["float32"] * 2, extra=extra)
    for outputs in both_ways(g, tmp_path):
        largest, indices = (array.ravel().tolist() for array in outputs.values())
        assert largest == [-3, -2, -5, -6]
        assert indices == pytest.approx([1.1, 2.1, 1.1, 0.1])


@pytest.mark.parametrize("shape", [(2, 5, 6, 2), (-1, -1, -1, 2)])
def test_they_agree_on_every_geometry(shape, tmp_path):
    g = Subgraph()
    x = g.input("float32", shape, value=g.values("float32", (2, 5, 6, 2)))
    windows = [((2, 2), (2, 2)), ((3, 4), (2, 1)), ((1, 3), (2, 3)), ((3, 2), (3, 2))]
    for padding, (kernel, strides) in itertools.product([SAME, VALID], windows):
        transposed(g, x, padding, kernel, strides)
        extra = pool_options(padding, kernel, strides, ACTIVATIONS.RELU * (padding == VALID))
        pooled = g.add("MaxPoolingWithArgmax2D", [x], ["float32"] * 2, extra=extra)
        if kernel == strides:
            g.add("MaxUnpooling2D", pooled, "float32", extra=extra)
    assert_same(*both_ways(g, tmp_path))


def test_a_model_verifies(tmp_path):
    path = encoder_and_decoder().save(tmp_path / "model.tflite")
    result = deploykit.verify(path, profile="armeb")
    assert result.passed and result.reference == "LiteRT"
    assert any("built-in operators do the same" in note for note in result.notes)


def test_the_reference_does_not_follow_a_wrong_translation(tmp_path, monkeypatch):
    right = CUSTOM["MaxUnpooling2D"]
    monkeypatch.setitem(CUSTOM, "MaxUnpooling2D", lambda call: right(call) * 1.01)
    with pytest.raises(AssertionError):
        assert_same(*both_ways(encoder_and_decoder(), tmp_path))


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (options(SAME, 2), "options are damaged"),
        (pool_options(SAME, (2, 0), (2, 2)), "positive window"),
        (pool_options(SAME, (2, 2), (3, 3)), "strides must be those of its window"),
    ],
)
def test_options_that_make_no_sense_are_refused(extra, cause, tmp_path):
    g = Subgraph()
    x = g.input("float32", (1, 2, 2, 1))
    g.add("MaxUnpooling2D", [x, x], "float32", extra=extra)
    with pytest.raises(InputError, match=f"'MaxUnpooling2D:0': .*{cause}"):
        prepare_model(g.save(tmp_path / "model.tflite"), {})
