"""TVM's simplifier holds that integers never overflow, even those that it negates itself."""

import numpy as np
from helpers import model_of, run_model


def test_comparisons_with_the_least_int32():
    inputs = {"x": np.int32([-(2**31), -(2**31) + 1, 0, 2**31 - 1])}
    body = """
        y_equal = Equal(x, least)
        y_at_most = LessOrEqual(x, least)
        y_at_least = GreaterOrEqual(least, x)
    """
    model = model_of(body, inputs, least=np.int32(-(2**31)))
    ((outputs, _),) = run_model("host", model, inputs)
    assert [array.tolist() for array in outputs.values()] == [[True, False, False, False]] * 3
