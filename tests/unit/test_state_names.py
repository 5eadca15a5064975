"""Pairs of state that are suggested by order, and names with a * in them."""

import pytest
from helpers import model_of, normal, saved

from deploykit import InputError
from deploykit.data.tensors import TensorSpec
from deploykit.frontend.state_pairs import likely_pairs, state_flags
from deploykit.workflows.bundles.compilation import prepared

PASTS = [f"past_key_values.{layer}.{kind}" for layer in (0, 1, 10) for kind in ("key", "value")]
PRESENTS = {name: name.replace("past_key_values", "present") for name in PASTS}


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("input_1:4 input_2:4", "output_1:4 output_2:4", "input_2=output_2"),
        ("x:4 p:8 q:6 r:8", "y:2 a:8 b:8 c:6", "p=a q=c r=b"),
        ("x:4 p:8 h_in:8 r:8", "y:2 a:8 b:8 h_out:8", "p=a h_in=h_out r=b"),
        ("x:4 p:8 q:8", "y:2 a:8", ""),
        ("left:4 right:4", "sum:4 product:4", ""),
    ],
)
def test_pairs_by_shape_and_order(inputs, outputs, pairs):
    def specs(text):
        parts = (word.split(":") for word in text.split())
        return [TensorSpec(name, "float32", (1, int(size))) for name, size in parts]

    assert likely_pairs(specs(inputs), specs(outputs)) == dict(p.split("=") for p in pairs.split())


def test_many_pairs_are_suggested_as_a_pattern_if_it_fits_no_other_input():
    def flags(*others):
        inputs, outputs = (
            [TensorSpec(name, "float32", (1,)) for name in names]
            for names in ([*PASTS, *others], PRESENTS.values())
        )
        return state_flags(PRESENTS, inputs, outputs)

    assert flags("x") == "--state 'past_key_values.*=present.*'"
    assert flags("past_key_values.length").count("--state past_key_values.") == len(PASTS)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    numbers = range(len(PASTS))
    body = " ".join(f"y{i} = Concat<axis=1>(p{i}, x)" for i in reversed(numbers))
    inputs = {name: normal(1, 1, 4) for name in ("x", *(f"p{i}" for i in numbers))}
    model = model_of(body, inputs, symbolic=[(f"p{i}", 1, "length") for i in numbers])
    names = {f"p{i}": PASTS[i] for i in numbers} | {f"y{i}": PRESENTS[PASTS[i]] for i in numbers}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[0], node.output[0] = names[node.input[0]], names[node.output[0]]
    return saved(model, tmp_path_factory.mktemp("decoder") / "decoder.onnx")


@pytest.mark.parametrize(
    "state",
    [
        {"past*": "present*"},
        {"past_key_values.*": "present.*"},
        {"past_key_values.*.key": "present.*.key", "past*.value": "present*.value"},
        {"past_key_values.*.*": "present.*.*"},
    ],
)
def test_a_star_pairs_by_name_and_bounds_all(decoder, state):
    options = prepared(decoder, {"state": state, "max_shapes": {"past*": (1, 9, 4)}})[1]
    assert options.state == PRESENTS
    assert options.max_shapes == dict.fromkeys(PASTS, (1, 9, 4))


def test_a_name_that_is_spelled_out_overrides_a_star(decoder):
    options = prepared(decoder, {"state": {PASTS[0]: "present.1.key", "past*": "present*"}})[1]
    assert options.state == PRESENTS | {PASTS[0]: "present.1.key"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"cache*": "present*"}}, "no input is like 'cache"),
        ({"state": {"*": "present*"}}, "input 'x' pairs with no output"),
        ({"state": {"past*": "present.0.key"}}, "pairs with no output"),
        ({"state": {"past*.key": "present.*", "past*y": "present*"}}, "pairs with no output"),
        ({"max_shapes": {"cache*": (1, 9, 4)}}, "no input or value is like"),
        ({"max_shapes": {"past*": (1, 9, 4), "*key": (1, 8, 4)}}, "disagree about"),
    ],
)
def test_a_star_that_fits_badly_is_refused(decoder, options, message):
    with pytest.raises(InputError, match=message):
        prepared(decoder, options)
