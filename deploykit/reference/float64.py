"""Evaluates a model in float64, to tell which of two differing answers is the exact one.

A wrong evaluation could excuse a wrong device, so ONNX Runtime vouches for every node:

1. A definition in `float64_operators` is used once it has matched ONNX Runtime on small integers
   of the same shapes, where neither side has rounding to blame.
2. Otherwise ONNX Runtime's own float64 kernel is used, if it has one.
3. Otherwise onnx.reference is, if ONNX Runtime's float32 result is the same to float32's accuracy.
4. Otherwise that float32 result stands.

A definition in `float64_classical` is used where ONNX Runtime is within its own rounding of it.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx

from deploykit.data.tensors import NEAR_WHOLE, Array, Tensors, dtype_name
from deploykit.errors import Unsupported
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference import float64_classical
from deploykit.reference.float64_operators import OPERATORS
from deploykit.reference.interpreter import Interpreter, Operands, Step
from deploykit.reference.onnx_runtimes import ONNX_REFERENCE, ONNX_RUNTIME

NARROW_FLOATS = ("float16", "bfloat16", "float32")
_NARROW_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT)
# Attributes that name the type of a result, or of the arithmetic.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision")
# How far a float32 sum may be off, as a share of the sizes of its terms.
_SUM_ERROR = 2.0**-20
# onnx.reference loops over these one element at a time.
_TOO_SLOW = {
    *("AveragePool", "Col2Im", "Conv", "ConvTranspose", "DeformConv", "GridSample", "LpPool"),
    *("MaxPool", "MaxUnpool", "NonMaxSuppression", "QLinearConv", "Resize", "RoiAlign", "Upsample"),
}


class Float64Reference:
    """The same graph, with float64 in place of every narrower floating-point type."""

    def __init__(self, model: onnx.ModelProto, output_names: Sequence[str]) -> None:
        self.interpreter = Interpreter(model)
        self._output_names = list(output_names)
        self._widened_steps: dict[Step, Step] = {}
        self._vouched_shapes: dict[tuple[object, ...], tuple[int, ...] | None] = {}

    def run(self, inputs: Tensors) -> dict[str, Array]:
        """Takes the model's ordinary inputs. Raises ReferenceFailure if it cannot."""
        outputs = self.interpreter.run(inputs, self.compute)
        return {name: widened(outputs[name]) for name in self._output_names}

    def compute(self, step: Step, operands: Operands) -> list[Array]:
        """One node's results in float64, whatever the precision of its operands."""
        wide = [None if array is None else widened(array) for array in operands]
        if _interpolates_bytes(step, wide):
            return [self._resized_bytes(step, wide)]
        if step.op_type in float64_classical.OPERATORS:
            return self._classical(step, wide)
        if (result := self._by_definition(step, wide)) is not None:
            return [result]
        if step not in self._widened_steps:
            self._widened_steps[step] = _widened_step(step)
        wide_step = self._widened_steps[step]
        try:
            results = self.interpreter.compute(wide_step, wide, ONNX_RUNTIME)
        except ReferenceFailure:
            results = self._without_a_kernel(step, wide_step, wide)
        return [widened(result) for result in results]

    def _resized_bytes(self, step: Step, operands: Operands) -> Array:
        """ONNX Runtime truncates its own rounding errors, and so makes 254 of a flat 255."""
        data, *settings = operands
        assert data is not None
        single = [None if array is None else _as_float32(array) for array in settings]
        (values,) = self.interpreter.compute(step, [data.astype(np.float32), *single])
        limits = np.iinfo(data.dtype)
        whole = np.trunc(values + np.sign(values) * NEAR_WHOLE)
        return np.asarray(whole.clip(limits.min, limits.max), data.dtype)

    def _classical(self, step: Step, operands: Operands) -> list[Array]:
        """The label, if it gives one, stays ONNX Runtime's."""
        rows = np.asarray(operands[0])
        *label, rounded = self.interpreter.compute(step, [_as_float32(rows)])
        with suppress(Unsupported, ValueError):
            if found := float64_classical.exact_scores(step.op_type, step.attributes, rows):
                exact, sizes = found
                fits = exact.shape == rounded.shape
                if fits and not (np.abs(exact - rounded) > _SUM_ERROR * sizes).any():
                    return [*label, exact]
        return [*label, widened(rounded)]

    def _by_definition(self, step: Step, operands: Operands) -> Array | None:
        arrays = [array for array in operands if array is not None]
        if step.op_type not in OPERATORS or step.node.domain or not all(a.size for a in arrays):
            return None
        key = (step.signature, *(array.shape for array in arrays))
        if key not in self._vouched_shapes:
            self._vouched_shapes[key] = self._vouched_shape(step, operands)
        if (shape := self._vouched_shapes[key]) is None:
            return None
        return OPERATORS[step.op_type](step.attributes, arrays, shape)

    def _vouched_shape(self, step: Step, operands: Operands) -> tuple[int, ...] | None:
        """The shape of the node's result, or None if our definition is not ONNX Runtime's."""
        random = np.random.default_rng(0)
        probes = [
            None if a is None else random.integers(-2, 3, a.shape, np.int8).astype(np.float32)
            for a in operands
        ]
        # A ValueError is a geometry that the definition does not have.
        with suppress(ReferenceFailure, ValueError):
            (expected,) = self.interpreter.compute(step, probes)
            arrays = [widened(probe) for probe in probes if probe is not None]
            if _agree(OPERATORS[step.op_type](step.attributes, arrays, expected.shape), expected):
                return expected.shape
        return None

    def _without_a_kernel(self, step: Step, wide_step: Step, operands: Operands) -> list[Array]:
        single = [None if array is None else _as_float32(array) for array in operands]
        try:
            rounded = self.interpreter.compute(step, single, ONNX_RUNTIME)
        except ReferenceFailure:
            # Then onnx.reference is the model's ordinary reference too.
            return self.interpreter.compute(wide_step, operands, ONNX_REFERENCE)
        if step.op_type not in _TOO_SLOW:
            with suppress(ReferenceFailure):
                exact = self.interpreter.compute(wide_step, operands, ONNX_REFERENCE)
                if all(map(_agree, exact, rounded)):
                    return exact
        return rounded


def _interpolates_bytes(step: Step, operands: Operands) -> bool:
    if step.op_type not in ("Resize", "Upsample") or step.node.domain:
        return False
    data, attributes = operands[0], step.attributes
    truncates = attributes.get("mode") == "linear" and not attributes.get("antialias")
    return truncates and data is not None and data.dtype in (np.uint8, np.int8)


def widened(array: Array) -> Array:
    return array.astype(np.float64) if dtype_name(array.dtype) in NARROW_FLOATS else array


def _as_float32(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _agree(exact: Array, rounded: Array) -> bool:
    exact, rounded = widened(exact), widened(rounded)
    if (exact.shape, exact.dtype) != (rounded.shape, rounded.dtype):
        return False
    if exact.dtype != np.float64:
        return np.array_equal(exact, rounded)
    largest = np.abs(rounded[np.isfinite(rounded)]).max(initial=0)
    return np.allclose(exact, rounded, 1e-5, 5e-6 * largest, equal_nan=True)


def _widened_step(step: Step) -> Step:
    node = onnx.NodeProto()
    node.CopyFrom(step.node)
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _NARROW_TYPES:
            attribute.i = onnx.TensorProto.DOUBLE
    return Step(node, {})
