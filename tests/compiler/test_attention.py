"""Attention as one kernel, in each of the ways that models spell it."""

import numpy as np
import pytest
from helpers import assert_computes, assert_matches, model_of, normal, schedules_of

LEAST = np.finfo(np.float32).min
SIZES = [("q", 0, "batch"), ("q", 2, "queries")]
SIZES += [(name, axis, size) for name in "kv" for axis, size in ((0, "batch"), (2, "keys"))]
SIZES += [("mask", 0, "batch"), ("mask", 2, "queries"), ("mask", 3, "keys")]
CONSTANTS = {"scale": np.float32(0.25), "least": LEAST, "zero": np.float32(0)}
CONSTANTS |= {"never": np.float32(-np.inf)}

ADDED_MASK = """
    turned = Transpose<perm=[0, 1, 3, 2]>(k) products = MatMul(q, turned)
    scaled = Mul(products, scale) bias = Where(mask, zero, least) scores = Add(scaled, bias)
    weights = Softmax(scores) y = MatMul(weights, v)
"""
# As PyTorch exports scaled_dot_product_attention.
WITHOUT_NAN = """
    turned = Transpose<perm=[0, 1, 3, 2]>(k) left = Mul(q, scale) right = Mul(turned, scale)
    products = MatMul(left, right) scores = Where(mask, products, never) shares = Softmax(scores)
    empty = IsNaN(shares) weights = Where(empty, zero, shares) y = MatMul(weights, v)
"""


def case(queries, keys, batch=1):
    """The mask is causal, and hides every key from the second query."""
    mask = np.tri(queries, keys, keys - queries, bool)
    mask[1:2] = False
    return {
        "q": normal(batch, 2, queries, 16),
        "k": normal(batch, 2, keys, 16, seed=1),
        "v": normal(batch, 2, keys, 24),
        "mask": np.tile(mask, (batch, 1, 1, 1)),
    }


def with_nan(inputs, name, token):
    inputs[name][0, 1, token, 3] = np.nan
    return inputs


@pytest.mark.parametrize(("profile", "body"), [("host", ADDED_MASK), ("armeb", WITHOUT_NAN)])
def test_the_pattern_for_tokens_and_for_prompts(profile, body):
    cases = [case(*sizes) for sizes in ((1, 1), (1, 300), (3, 129, 2), (7, 7), (50, 77, 2))]
    # A weight of 0 does not hide a NaN, though the key is masked.
    cases += [with_nan(case(queries, 40), name, 39) for queries in (3, 40) for name in "kv"]
    model = model_of(body, cases[0], symbolic=SIZES, **CONSTANTS)
    schedules = schedules_of(model, profile)
    assert "attention" in schedules and "tiled" not in schedules
    assert_matches(profile, model, *cases, threads=2)


def test_weights_that_are_an_output_are_computed_apart():
    inputs = case(5, 9)
    model = model_of(ADDED_MASK + "y_weights = Identity(weights)", inputs, **CONSTANTS)
    assert "attention" not in schedules_of(model, "host")


def test_the_standard_operator_with_grouped_heads_and_a_past():
    body = 'y, y_keys, y_values = Attention<is_causal=1, softcap=3.0>(q, k, v, "", keys, values)'
    inputs = {"q": normal(1, 4, 9, 8), "k": normal(1, 2, 9, 8), "v": normal(1, 2, 9, 8, seed=1)}
    inputs |= {"keys": normal(1, 2, 5, 8), "values": normal(1, 2, 5, 8, seed=1)}
    model = model_of(body, inputs, 23)
    assert {"attention", "cache"} <= set(schedules_of(model, "host"))
    assert_matches("host", model, inputs)


def test_a_token_whose_keys_are_shared_by_more_heads_than_a_tile_has():
    inputs = {"q": normal(1, 12, 1, 24), "k": normal(1, 2, 141, 24), "v": normal(1, 2, 141, 40)}
    assert_computes("host", "y = Attention(q, k, v)", inputs, opset=23)
