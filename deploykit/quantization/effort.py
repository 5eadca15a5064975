"""Estimates what a choice of precisions costs on a CPU, to rank one widening against another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from deploykit.frontend import graphs
from deploykit.frontend.traits import PRODUCTS
from deploykit.profile.cpus import has_fpu, vector_unit
from deploykit.profile.schema import Profile
from deploykit.quantization.layers import Assignment, Layers, Precision, Precisions
from deploykit.quantization.operators import FUNCTIONS, TRANSCENDENTAL

_Prices = tuple[float, float, float]
"""In int8, int16 and float."""

# A doubling of the RAM counts as much as this share of the time.
_WORTH_OF_RAM = 0.25


@dataclass(frozen=True)
class _Cpu:
    """Rough instructions for one element."""

    multiply_add: _Prices
    arithmetic: _Prices
    transcendental: _Prices
    quantize: float
    dequantize: float


_NO_FPU = _Cpu((3.5, 9, 70), (25, 35, 80), (6, 8, 1300), quantize=650, dequantize=110)
_SCALAR_FPU = _Cpu((3.5, 9, 4), (20, 30, 5), (6, 8, 60), quantize=20, dequantize=5)
_VECTORS = _Cpu((0.3, 2, 0.5), (3, 25, 3), (4, 4, 20), quantize=12, dequantize=3)


class Effort:
    def __init__(
        self, layers: Layers, shapes: Mapping[str, tuple[int, ...]], profile: Profile
    ) -> None:
        self._layers = layers
        self._cpu = (
            _VECTORS if vector_unit(profile) else _SCALAR_FPU if has_fpu(profile) else _NO_FPU
        )
        self._shapes = dict(shapes)
        self._shapes |= {name: array.shape for name, array in layers.constants.items()}
        self._sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        self._reads = [
            [name for name in graphs.names_read(node) if name in shapes] for node in layers.nodes
        ]
        self._prices = {i: self._prices_of(layers.nodes[i]) for i in layers.layers}
        int8 = layers.assign(dict.fromkeys(layers.layers, Precision.INT8))
        self._int8 = self._instructions(int8) or 1, self._peak_bytes(int8) or 1

    def __call__(self, precisions: Precisions) -> float:
        """Time and RAM in one figure, which is near 1 for int8 throughout."""
        assignment = self._layers.assign(precisions)
        time, ram = self._instructions(assignment), self._peak_bytes(assignment)
        return time / self._int8[0] + _WORTH_OF_RAM * ram / self._int8[1]

    def _instructions(self, assignment: Assignment) -> float:
        """Of the layers, and of the conversions between them."""
        total = sum(prices[assignment.nodes[i]] for i, prices in self._prices.items())
        made_at, converted = dict[str, Precision](), set[tuple[str, bool]]()
        for position, node in enumerate(self._layers.nodes):
            precision = assignment.nodes[position]
            for name in self._reads[position]:
                is_float = precision == Precision.FLOAT
                if is_float != (made_at.get(name, Precision.FLOAT) == Precision.FLOAT):
                    converted.add((name, is_float))
            made_at |= dict.fromkeys(node.output, precision)
        for name, to_float in converted:
            total += self._sizes[name] * (self._cpu.dequantize if to_float else self._cpu.quantize)
        return total

    def _peak_bytes(self, assignment: Assignment) -> int:
        """The most that one layer reads and writes."""

        def size(name: str) -> int:
            bits = assignment.values.get(name, Precision.FLOAT)
            is_callers = name in self._layers.outputs or name not in self._layers.makers
            return 0 if is_callers else self._sizes.get(name, 0) * bits // 8

        nodes = self._layers.nodes
        return max(sum(map(size, [*self._reads[i], *nodes[i].output])) for i in self._prices)

    def _prices_of(self, node: onnx.NodeProto) -> dict[Precision, float]:
        elements = max(self._sizes.get(name, 0) for name in (node.input[0], node.output[0]))
        prices = self._cpu.arithmetic
        if node.op_type in PRODUCTS:
            elements, prices = self._multiply_adds(node), self._cpu.multiply_add
        elif node.op_type in TRANSCENDENTAL:
            prices = self._cpu.transcendental
        elif node.op_type in FUNCTIONS:
            # In integers, any function of one value is a table.
            prices = (*self._cpu.transcendental[:2], prices[2])
        return {each: elements * price for each, price in zip(Precision, prices, strict=True)}

    def _multiply_adds(self, node: onnx.NodeProto) -> int:
        lhs, rhs = self._shapes[node.input[0]], self._shapes[node.input[1]]
        results = self._sizes[node.output[0]]
        if node.op_type == "Conv":
            return results * math.prod(rhs[1:])
        if node.op_type == "ConvTranspose":
            return math.prod(lhs) * math.prod(rhs[1:])
        return results * (lhs[0] if graphs.attributes(node).get("transA") else lhs[-1])
