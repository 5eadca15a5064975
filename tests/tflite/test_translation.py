"""Each operator's translation, run in ONNX Runtime, against LiteRT's reference kernels."""

import json
import re

import onnx
import pytest
from helpers import ROOT
from tflite_files import assert_same, assert_translated, by_litert
from tflite_recipes import RECIPES, built

from deploykit.frontend.preparation import prepare_model
from deploykit.frontend.tflite.operators.table import BUILT_IN, CUSTOM
from deploykit.frontend.tflite.schema import operator_name
from deploykit.frontend.translated import STATE, metadata_of
from deploykit.reference.interpreter import Interpreter


@pytest.mark.parametrize("name", RECIPES)
def test_it_computes_what_litert_does(name, tmp_path):
    assert_translated(built(name), tmp_path)


def test_the_manual_lists_every_operator():
    table = (ROOT / "docs/tflite.md").read_text().split("## Operators")[1].split("Any other")[0]
    assert set(re.findall(r"`(\w+)`", table)) == {*BUILT_IN, *CUSTOM}


def test_every_operator_is_in_a_recipe():
    used = {operator_name(code) for name in RECIPES for code in built(name).model.operatorCodes}
    # That one has a test of its own.
    assert BUILT_IN.keys() - used == {"LOCAL_RESPONSE_NORMALIZATION"}


@pytest.mark.parametrize(
    "name", ["variables", "branches", "rnns-float32", "integer_svdf", "lstms-int8"]
)
def test_the_state_that_it_lists_carries_a_stream(name, tmp_path):
    path = built(name).save(tmp_path / "model.tflite")
    model = prepare_model(path, {}).source.model
    variables = json.loads(metadata_of(model)[STATE])
    model.graph.output.extend(onnx.ValueInfoProto(name=each["final"]) for each in variables)
    interpreter = Interpreter(model)
    stream, state = [built(name, seed=seed).feeds for seed in range(4)], {}
    for feeds, expected in zip(stream, by_litert(path, *stream), strict=True):
        outputs = interpreter.run(feeds | state)
        state = {each["initial"]: outputs.pop(each["final"]) for each in variables}
        assert_same(outputs, expected)
