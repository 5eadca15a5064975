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
# What a product holds in memory of each element of its operand, and of its result.
_PRODUCT_BITS = {
    Precision.INT8: (0, 0),
    Precision.INT16: (32, 64),
    Precision.INT16_WEIGHTS: (64, 64),
    Precision.FLOAT: (32, 32),
}


@dataclass(frozen=True)
class _Cpu:
    """Rough instructions for one element."""

    multiply_add: _Prices
    long_multiply_add: float
    """Of two int16, whose sum takes 64 bits."""
    arithmetic: _Prices
    transcendental: _Prices
    quantize: float
    dequantize: float


_NO_FPU = _Cpu((3.5, 9, 60), 27, (25, 35, 80), (6, 8, 1300), quantize=650, dequantize=110)
_SCALAR_FPU = _Cpu((3.5, 9, 4), 27, (20, 30, 5), (6, 8, 60), quantize=20, dequantize=5)
_VECTORS = _Cpu((0.3, 2, 0.5), 5, (3, 25, 3), (4, 4, 20), quantize=12, dequantize=3)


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
        int8, floats = (dict.fromkeys(layers.layers, p) for p in (Precision.INT8, Precision.FLOAT))
        self._int8_time = self._instructions(int8, layers.assign(int8)) or 1
        self._int8_bytes = max(self._bytes(int8, layers.assign(int8))) or 1
        self._float_bytes = max(self._bytes(floats, layers.assign(floats)))

    def __call__(self, precisions: Precisions) -> float:
        """Time and RAM in one figure, which is near 1 for int8 throughout."""
        assignment = self._layers.assign(precisions)
        time, sizes = (
            self._instructions(precisions, assignment),
            self._bytes(precisions, assignment),
        )
        # Each layer that needs more than the float model does counts again, though only one peaks.
        ram = max(sizes) + sum(max(size - self._float_bytes, 0) for size in sizes)
        return time / self._int8_time + _WORTH_OF_RAM * ram / self._int8_bytes

    def _instructions(self, precisions: Precisions, assignment: Assignment) -> float:
        """Of the layers, and of the conversions between them."""
        total = sum(prices[precisions[i]] for i, prices in self._prices.items())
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

    def _bytes(self, precisions: Precisions, assignment: Assignment) -> list[int]:
        """What each layer reads and writes."""

        def size(name: str, least_bits: int) -> int:
            bits = assignment.values.get(name, Precision.FLOAT)
            is_callers = name in self._layers.outputs or name not in self._layers.makers
            return self._sizes.get(name, 0) * max(0 if is_callers else bits, least_bits) // 8

        found = []
        for layer, precision in precisions.items():
            node = self._layers.nodes[layer]
            read, written = _PRODUCT_BITS[precision] if node.op_type in PRODUCTS else (0, 0)
            reads = sum(size(name, read) for name in self._reads[layer])
            found.append(reads + size(node.output[0], written))
        return found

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
        by_precision = dict(
            zip((Precision.INT8, Precision.INT16, Precision.FLOAT), prices, strict=True)
        )
        by_precision[Precision.INT16_WEIGHTS] = self._cpu.long_multiply_add
        return {precision: elements * price for precision, price in by_precision.items()}

    def _multiply_adds(self, node: onnx.NodeProto) -> int:
        lhs, rhs = self._shapes[node.input[0]], self._shapes[node.input[1]]
        results = self._sizes[node.output[0]]
        if node.op_type == "Conv":
            return results * math.prod(rhs[1:])
        if node.op_type == "ConvTranspose":
            return math.prod(lhs) * math.prod(rhs[1:])
        return results * (lhs[0] if graphs.attributes(node).get("transA") else lhs[-1])
