from deploykit.data.generation import candidate_inputs
from deploykit.data.tensors import TensorSpec


def test_likely_sizes_are_lowered_to_the_bounds_before_the_bounds_are_tried():
    specs = [TensorSpec(name="x", dtype="float32", shape=("n", "length"))]
    candidates = candidate_inputs(specs, {}, {"n": 2, "length": 576}, 0, [{"n": 16, "length": 192}])
    shapes = list(dict.fromkeys(inputs["x"].shape for inputs in candidates))
    assert shapes[1:3] == [(2, 192), (2, 576)]
