"""What a recipe uses to add a node: random choices, hostile values, and the tensors so far."""

import itertools

import ml_dtypes
import numpy as np
import onnx

from deploykit.data.tensors import DLPACK_CODES, is_float
from deploykit.frontend.graphs import dtype_name, element_type
from differential.graph import Graph, Step, Tensor
from differential.oracle import Kind, Rejected, answer

FLOATS = ("float32", "float32", "float32", "float16", "float64", "bfloat16")
_OPSETS = (7, 8, 9, 10, 11, 11, 12, 13, 13, 14, 15, 16, 17, 18, 18, 19, 20, 21, 22, 23, 24, 26)
_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 17, 33, 70)
_NEED_FIXED_WEIGHTS = ("Conv", "ConvInteger", "ConvTranspose", "GRU", "LSTM", "QLinearConv", "RNN")
_NEED_FIXED_WEIGHTS += ("DeformConv", "DynamicQuantizeLSTM", "FusedConv", "MatMulNBits")
_MOST_ELEMENTS = 30_000
# The product of a few of these neither overflows float32 nor vanishes.
_LARGEST_TERM, _SMALLEST_TERM = 1e6, 1e-12
_LARGEST_INTEGER_TERM = 255


class Builder:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.pick(*_OPSETS)
        self.steps, self.settings, self.stored = [], set(), set()
        self.kind = Kind.MOVES
        self._share_stored = self.pick(0, 0.3, 0.5, 1)
        self._is_hostile = self.chance(0.5)
        self._names = (f"t{number}" for number in itertools.count())

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share=0.5):
        return bool(self.random.random() < share)

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def integers(self, count, low, high):
        return [self.integer(low, high) for _ in range(count)]

    def flag(self):
        return self.integer(0, 1)

    def size(self):
        return self.pick(*_SIZES)

    def shape(self, rank):
        while np.prod(shape := [self.size() for _ in range(rank)]) > 3000:
            pass
        return tuple(shape)

    def axis(self, rank):
        return self.signed(self.integer(0, rank - 1), rank)

    def signed(self, axis, rank):
        return int(axis - rank if self.opset >= 11 and self.chance(0.3) else axis)

    def axes(self, rank, least=1):
        chosen = self.random.permutation(rank)[: self.integer(min(least, rank), rank)]
        return [self.signed(axis, rank) for axis in chosen]

    def schema(self, op_type):
        if not onnx.defs.has(op_type, self.opset):
            raise Rejected(f"operator set {self.opset} has no {op_type}")
        return onnx.defs.get_schema(op_type, self.opset)

    def types(self, op_type, index=0):
        """Those that the operator takes in this operator set, with floats more often."""
        allowed = self.schema(op_type).inputs[index].types
        names = (name[7:-1].upper() for name in sorted(allowed) if name.startswith("tensor("))
        dtypes = [dtype_name(getattr(onnx.TensorProto, name)) for name in names]
        return [d for d in (*dtypes, *FLOATS) if d in dtypes and d in DLPACK_CODES]

    def values(self, shape, dtype):
        if dtype == "bool":
            return np.asarray(self.random.random(shape) < self.pick(0, 0.5, 0.5, 1))
        make = self._floats if is_float(dtype) else self._integers
        return np.asarray(make(shape, dtype)).astype(dtype)

    def _floats(self, shape, dtype):
        plain = self.random.standard_normal(shape)
        style = self.pick("plain", "plain", "ties", "wide", "offset", "large", "small", "special")
        if not self._is_hostile:
            return plain
        if style == "special":
            edges = [0.0, -0.0, np.nan, np.inf, -np.inf, 1, -1]
            if self.kind not in (Kind.SUMS, Kind.STEPS):
                limits = ml_dtypes.finfo(dtype)
                edges += [float(limits.max), float(limits.min), 1e-30, 2.0**23 + 1, 2.0**31]
            is_special = self.random.random(shape) < self.pick(0.03, 0.4, 1)
            return np.where(is_special, self.random.choice(edges, shape), plain)
        return {
            "plain": plain,
            "ties": np.round(plain * 3) / 2,
            "wide": plain * 10.0 ** self.random.uniform(-6, 3, shape),
            "offset": plain + self.pick(-1000, 100, 1000),
            "large": plain * self.pick(30, 300),
            "small": plain * 1e-4,
        }[style]

    def _integers(self, shape, dtype):
        limits = np.iinfo(dtype)
        small = self.random.integers(max(limits.min, -9), 10, shape).astype(dtype)
        if not self._is_hostile or (self.kind is Kind.SUMS and limits.bits > 8):
            return small
        edges = np.array([limits.min, limits.max, 0, 1, max(limits.min, -1)], dtype)
        return self.pick(
            small,
            self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True),
            self.random.choice(edges, shape),
            np.full(shape, self.pick(*edges)),
        )

    def given(self, array, share_stored=None):
        """A new input or weight."""
        tensor = Tensor(next(self._names), np.asarray(array))
        if self.chance(self._share_stored if share_stored is None else share_stored):
            self.stored.add(tensor)
        return tensor

    def fresh(self, shape, dtype):
        return self.given(self.values(tuple(shape), dtype))

    def plain(self, shape, dtype="float32", scale=1):
        """A new input or weight with friendly values."""
        return self.given((self.random.standard_normal(shape) * scale).astype(dtype))

    def setting(self, values, dtype="int64", share_stored=0.85):
        """An input that acts as an attribute, such as a shape."""
        self.settings.add(tensor := self.given(np.array(values, dtype), share_stored))
        return tensor

    def data(self, op_type, ranks=range(5), types=None, index=0):
        """A node's main input: mostly the result of an earlier one."""
        types = types or self.types(op_type, index)
        earlier = [t for t in self._usable() if t.rank in ranks and t.dtype in types]
        if earlier and self.chance(0.85):
            return self.pick(*earlier[-3:])
        shape = self.shape(self.pick(*ranks))
        if shape and self.kind is not Kind.SUMS and self.chance(0.02):
            shape = (0, *shape[1:])
        return self.fresh(shape, self.pick(*types))

    def beside(self, shape, dtype):
        """A further operand, which may be one that another node has made or read."""
        earlier = [t for t in self._usable() if (t.shape, t.dtype) == (tuple(shape), dtype)]
        return self.pick(*earlier) if earlier and self.chance() else self.fresh(shape, dtype)

    def broadcast_to(self, shape, dtype):
        kept = shape[self.pick(0, 0, self.integer(0, len(shape))) :]
        return self.beside([1 if self.chance(0.2) else size for size in kept], dtype)

    def _usable(self):
        tensors = dict.fromkeys(t for step in self.steps for t in (*step.inputs, *step.outputs))
        return [t for t in tensors if t not in self.settings and self._suits(t)]

    def _suits(self, tensor):
        if tensor.alternatives or not tensor.array.size:
            return False
        if tensor.noise is not None:
            takes_noise = self.kind not in (Kind.JUMPS, Kind.STEPS) and is_float(tensor.dtype)
            if not takes_noise or not np.isfinite(tensor.noise).all():
                return False
        if self.kind not in (Kind.SUMS, Kind.STEPS):
            return True
        sizes = np.abs(tensor.array.astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        largest = _LARGEST_TERM if is_float(tensor.dtype) else _LARGEST_INTEGER_TERM
        return bool(((sizes <= largest) & (sizes >= _SMALLEST_TERM)).all())

    def add(self, op_type, *inputs, outputs=1, domain="", disputed=False, slack=0, **attributes):
        """Adds a node, without the attributes that its version lacks. Returns its first result."""
        results = [self.result() for _ in range(outputs)]
        is_standard = not domain and op_type != "SimplifiedLayerNormalization"
        if is_standard:
            known = self.schema(op_type).attributes
            attributes = {name: value for name, value in attributes.items() if name in known}
        names = [tensor.name if tensor else "" for tensor in inputs]
        while names and not names[-1]:
            names.pop()
        made = [tensor.name for tensor in results]
        node = onnx.helper.make_node(op_type, names, made, domain=domain, **attributes)
        declared = self._inferred(node, inputs) if is_standard else {}
        self.add_step([node], [tensor for tensor in inputs if tensor], results, disputed, slack)
        for tensor in (tensor for tensor in results if tensor.name in declared):
            if declared[tensor.name].tensor_type.elem_type != element_type(tensor.dtype):
                self.steps.pop()
                raise Rejected("onnx.reference gives the wrong type")
        return results[0]

    def add_with_list(self, op_type, data, name, values, *others, share_stored=0.85, **attributes):
        """For a list that is an attribute in older operator sets, and later the second input."""
        if name in self.schema(op_type).attributes:
            return self.add(op_type, data, **attributes, **{name: values})
        listed = None if values is None else self.setting(values, share_stored=share_stored)
        return self.add(op_type, data, listed, *others, **attributes)

    def add_text(self, text, **tensors):
        """Adds nodes in ONNX's text syntax, which make `{y}` from the tensors that they name."""
        result = self.result()
        names = {key: tensor.name for key, tensor in tensors.items()}
        body = text.format(y=result.name, t=f"{result.name}_", **names)
        nodes = list(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node)
        self.add_step(nodes, list(tensors.values()), [result])
        return result

    def result(self):
        return Tensor(next(self._names), np.zeros(0))

    def add_step(self, nodes, inputs, outputs, disputed=False, slack=0):
        step = Step(nodes, list(dict.fromkeys(inputs)), outputs)
        answer(step, self.opset, self.kind, self.settings, disputed, slack)
        if any(tensor.array.size > _MOST_ELEMENTS for tensor in outputs):
            raise Rejected("it is too large")
        self.steps.append(step)

    def _inferred(self, node, inputs):
        types = {
            t.name: onnx.helper.make_tensor_type_proto(element_type(t.dtype), t.shape)
            for t in inputs
            if t
        }
        imports = [onnx.helper.make_opsetid("", self.opset)]
        try:
            return onnx.shape_inference.infer_node_outputs(
                self.schema(node.op_type), node, types, opset_imports=imports
            )
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise Rejected(error) from error

    def graph(self):
        """Its outputs are all that nothing reads, and some that something does."""
        read = {tensor for step in self.steps for tensor in step.inputs}
        made = [tensor for step in self.steps for tensor in step.outputs]
        outputs = [tensor for tensor in made if tensor not in read or self.chance(0.15)]
        graph = Graph(self.opset, self.steps, outputs, frozenset(self.stored), {})
        share, shared_names = self.pick(0, 0, 0.3, 0.8), self.chance(0.7)
        free_sizes = {size for size in range(100) if self.chance(share)}
        fixed = self.stored | self.settings
        for step in self.steps:
            if step.nodes[0].op_type in _NEED_FIXED_WEIGHTS:
                fixed.update(step.inputs[1:])
        for tensor in graph.given:
            if tensor in fixed:
                continue
            for axis, size in enumerate(tensor.shape):
                if size in free_sizes:
                    name = f"n{size}" if shared_names else f"{tensor.name}_{axis}"
                    graph.symbols[tensor, axis] = name
        if self.opset >= 13 and len(self.steps) <= 6:
            graph.inside = self.pick(*[None] * 6, "If", "Loop")
        return graph
