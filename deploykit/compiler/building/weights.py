"""Records the weight transform while a graph is imported. It sees shapes, never values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from deploykit.compiler.building.values import Constant, Value, Weight
from deploykit.data.tensors import DLPACK_CODES, TensorSpec
from deploykit.frontend import graphs, transform

Static = Constant | Weight
_GROWING = {"Winograd": "Winograd's method", "NarrowSums": "Summing in 16 bits"}
"""The passes that make weights larger."""


class TransformRecorder:
    def __init__(self, sources: Sequence[TensorSpec], opset: int) -> None:
        self._sources = sources
        opsets = {"": opset, transform.DOMAIN: transform.DOMAIN_VERSION}
        self._imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._names = {spec.name for spec in sources}
        self._derived: dict[bytes, list[Weight]] = {}
        self._added_bytes: dict[str, dict[str, int]] = {name: {} for name in _GROWING}

    def as_weight(self, value: Static) -> Weight:
        if isinstance(value, Weight):
            return value
        name = self._new_name("constant")
        self._constants[name] = onnx.numpy_helper.from_array(value.array, name)
        return Weight(name, value.shape, value.dtype)

    def derive(
        self,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        results: Sequence[TensorSpec | None],
    ) -> list[Weight] | None:
        """Moves a node into the transform. None if a result's shape or type rules that out."""
        specs = [spec for spec in results if spec and spec.dtype in DLPACK_CODES]
        if len(specs) < len(results):
            return None
        step = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        for value in inputs:
            step.input.append(self.as_weight(value).name if isinstance(value, Static) else "")
        # A weight that several layers share is transformed, and stored, once.
        if (key := step.SerializeToString()) not in self._derived:
            stem = next(value.name for value in inputs if isinstance(value, Weight))
            made = [Weight(self._new_name(stem), spec.shape, spec.dtype) for spec in specs]
            step.output.extend(weight.name for weight in made)
            self._nodes.append(step)
            self._derived[key] = made
        return self._derived[key]

    def pack_panels(self, value: Static, width: int, groups: int) -> Weight:
        result = transform.packed_shape(value.shape, width, groups), value.dtype
        steps = self.own_step(transform.PACK_PANELS, [value], [result], width=width, groups=groups)
        return steps[0]

    def own_step(
        self,
        op_type: str,
        inputs: Sequence[Static],
        results: Sequence[tuple[Sequence[int], str]],
        **attributes: Any,
    ) -> list[Weight]:
        """One that `model/transform.py` defines. `results` are its shapes and types."""
        names = [self.as_weight(value).name for value in inputs]
        step = onnx.helper.make_node(op_type, names, [], domain=transform.DOMAIN, **attributes)
        if (key := step.SerializeToString()) not in self._derived:
            made = [Weight(self._new_name(names[0]), tuple(s), dtype) for s, dtype in results]
            step.output.extend(weight.name for weight in made)
            self._nodes.append(step)
            self._derived[key] = made
        return self._derived[key]

    def record_growth(self, packed: Weight, source: Value | None, name: str = "Winograd") -> None:
        """Says that the pass of that name stores `packed`, in place of any `source`."""
        self._added_bytes[name][packed.name] = _bytes(packed) - (_bytes(source) if source else 0)

    def notes_on_growth(self, packed: Sequence[Weight]) -> list[str]:
        notes = []
        for name, sizes in self._added_bytes.items():
            if added := [sizes[weight.name] for weight in packed if weight.name in sizes]:
                layers = "1 layer" if len(added) == 1 else f"{len(added)} layers"
                notes.append(
                    f"{_GROWING[name]} makes {layers} faster, for {sum(added) / 1e3:,.0f} KB more "
                    f"of weights. --disable-pass {name} saves that flash."
                )
        return notes

    def finish(self, packed: Sequence[Weight]) -> onnx.ModelProto:
        outputs = [graphs.value_info(_spec(weight)) for weight in packed]
        nodes = graphs.needed_nodes(self._nodes, (weight.name for weight in packed))
        used = {name for node in nodes for name in node.input} | {w.name for w in packed}
        constants = [tensor for name, tensor in self._constants.items() if name in used]
        inputs = [graphs.value_info(spec) for spec in self._sources]
        graph = onnx.helper.make_graph(nodes, "weight transform", inputs, outputs, constants)
        return onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=self._imports, graph=graph)

    def _new_name(self, stem: str) -> str:
        name = f"{stem.partition('#')[0]}#{len(self._names)}"
        while name in self._names:
            name += "#"
        self._names.add(name)
        return name


def _bytes(value: Value) -> int:
    return int(math.prod(value.shape)) * np.dtype(value.dtype).itemsize


def _spec(weight: Weight) -> TensorSpec:
    return TensorSpec(weight.name, weight.dtype, weight.shape)
