"""The table of recipes, each of which adds one operator with random attributes to a graph."""

import numpy as np

from deploykit.data.tensors import is_float

RECIPES = {}


def recipe(kind, op_types):
    def register(function):
        RECIPES.update(dict.fromkeys(op_types.split(), (kind, function)))
        return function

    return register


def has_nan(*tensors):
    return any(is_float(t.dtype) and np.isnan(t.array).any() for t in tensors)


def is_finite(*tensors):
    return all(not is_float(t.dtype) or np.isfinite(t.array).all() for t in tensors)
