"""Writes .tflite files with LiteRT's schema, and holds deploykit's results to LiteRT's own."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter as LiteRtInterpreter
from ai_edge_litert.interpreter import OpResolverType
from helpers import open_session

from deploykit.device.selection import DeviceRequest, reached
from deploykit.frontend.preparation import prepare_model
from deploykit.frontend.tflite.schema import packed
from deploykit.profile.lookup import load_profile
from deploykit.reference.interpreter import Interpreter
from deploykit.support.isolation import isolated
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
ACTIVATIONS = schema.ActivationFunctionType


@dataclass(frozen=True)
class Tensor:
    index: int
    dtype: str
    scale: object = None


class Subgraph:
    """Each operator's results become outputs, unless `hidden` or `returns` says otherwise."""

    def __init__(self, model=None, seed=0):
        self.model = model or schema.ModelT(3, [], [], buffers=[schema.BufferT()], signatureDefs=[])
        self.record = schema.SubGraphT([], [], [], [])
        self.number = len(self.model.subgraphs)
        self.model.subgraphs.append(self.record)
        self.random = np.random.default_rng(seed)
        self.feeds = {}

    def subgraph(self):
        return Subgraph(self.model, len(self.model.subgraphs))

    def tensor(self, dtype, shape=(), scale=None, zero=0, axis=0, name=None, data=None, **fields):
        index = len(self.record.tensors)
        record = schema.TensorT(
            [max(size, 1) if size else 0 for size in shape],
            getattr(schema.TensorType, dtype.upper()),
            name=name or f"t{self.number}_{index}",
            **fields,
        )
        if -1 in shape:
            record.shapeSignature = list(shape)
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            record.quantization = schema.QuantizationParametersT(
                scale=scales,
                zeroPoint=np.full(scales.size, zero, np.int64),
                quantizedDimension=axis,
            )
        if data is not None:
            record.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))
        self.record.tensors.append(record)
        return Tensor(index, dtype, scale)

    def values(self, dtype, shape, bound=None):
        """Integers span their type, with its two limits far more often than by chance."""
        if dtype == "bool":
            return self.random.random(shape) < 0.5
        if "float" in dtype:
            return np.asarray(self.random.standard_normal(shape) * (bound or 1), dtype)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if bound or np.dtype(dtype).itemsize > 2:
            low, high = max(low, -(bound or 1000)), bound or 1000
        margin = (high - low) // 16
        wide = self.random.integers(low - margin, high + margin + 1, shape)
        return np.asarray(np.clip(wide, low, high), dtype)

    def input(self, dtype, shape, scale=None, zero=0, value=None, name=None):
        """A size of -1 is free, and is 3 in the values fed."""
        name = name or f"x{self.number}_{len(self.record.tensors)}"
        tensor = self.tensor(dtype, shape, scale, zero, name=name)
        self.record.inputs.append(tensor.index)
        if value is None and dtype != "resource":
            value = self.values(dtype, [3 if size == -1 else size for size in shape])
        self.feeds[name] = None if value is None else np.asarray(value, dtype)
        return tensor

    def constant(self, data, dtype="int32", scale=None, zero=0, axis=0, name=None):
        array = np.asarray(data, dtype)
        return self.tensor(dtype, array.shape, scale, zero, axis, name, array)

    def weights(self, dtype, shape, scale=None, zero=0, axis=0, bound=None, name=None):
        return self.constant(self.values(dtype, shape, bound), dtype, scale, zero, axis, name)

    def variable(self, dtype, shape, scale=None, zero=0):
        return self.tensor(dtype, shape, scale, zero, isVariable=True)

    def add(self, kind, inputs, results, table=None, hidden=False, extra=None, **options):
        """A result is a Tensor, a dtype, or (dtype, scale, zero point). Lists become int32."""
        operands = [x if isinstance(x, Tensor | None) else self.constant(x) for x in inputs]
        outputs = [
            self._result(kind, each)
            for each in (results if isinstance(results, list) else [results])
        ]
        operator = schema.OperatorT(
            self._code(kind),
            [x.index if x else -1 for x in operands],
            [y.index for y in outputs],
            **extra or {},
        )
        if table and hasattr(schema.BuiltinOptions, f"{table}Options"):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        elif table:
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{table}Options")
            operator.builtinOptions2 = getattr(schema, f"{table}OptionsT")(**options)
        self.record.operators.append(operator)
        if not hidden:
            self.record.outputs += operator.outputs
        return outputs if isinstance(results, list) else outputs[0]

    def returns(self, *tensors):
        self.record.outputs = [tensor.index for tensor in tensors]

    def sign(self, key, inputs, outputs):
        maps = [
            [schema.TensorMapT(n, t.index) for n, t in side.items()] for side in (inputs, outputs)
        ]
        self.model.signatureDefs.append(schema.SignatureDefT(*maps, key, self.number))

    def save(self, path):
        path.write_bytes(packed(self.model))
        return path

    def _result(self, kind, described):
        if isinstance(described, Tensor):
            return described
        dtype, *quantization = [described] if isinstance(described, str) else described
        return self.tensor(
            dtype, (), *quantization, name=f"{kind.lower()}{self.number}_{len(self.record.tensors)}"
        )

    def _code(self, kind):
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(
            min(number, 127), version=1 + (kind == "BROADCAST_TO"), builtinCode=number
        )
        if number == schema.BuiltinOperator.CUSTOM:
            code.customCode = kind
        self.model.operatorCodes.append(code)
        return len(self.model.operatorCodes) - 1


def by_litert(path, *runs, kernels=OpResolverType.BUILTIN_REF):
    """The outputs of each run, with state carried on. It shares no code with our reference."""

    def run():
        interpreter = LiteRtInterpreter(
            str(path),
            experimental_op_resolver_type=kernels,
            # That would keep XNNPACK out.
            experimental_preserve_all_tensors=kernels == OpResolverType.BUILTIN_REF,
        )
        indices = {entry["name"]: entry["index"] for entry in interpreter.get_input_details()}
        for name, array in runs[0].items():
            interpreter.resize_tensor_input(indices[name], array.shape)
        interpreter.allocate_tensors()
        results = []
        for feeds in runs:
            for name, array in feeds.items():
                interpreter.set_tensor(indices[name], array)
            interpreter.invoke()
            outputs = interpreter.get_output_details()
            results.append(
                {each["name"]: interpreter.get_tensor(each["index"]) for each in outputs}
            )
        return results

    return isolated(run)


def assert_same(actual, expected):
    """Integers must be equal to the bit."""
    assert expected and actual.keys() == expected.keys()
    wrong = []
    for name, wanted in expected.items():
        found = actual[name]
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            wrong.append(f"{name}: {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}")
            continue
        agrees = found == wanted
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.abs(wanted, dtype=np.float64) < 1e30]).max(initial=0)
            agrees = np.isclose(found, wanted, 1e-4, 1e-5 * scale, equal_nan=True)
        if not agrees.all():
            pairs = found[~agrees][:3], wanted[~agrees][:3]
            wrong.append(
                f"{name}: {(~agrees).sum()} of {agrees.size}, as {pairs[0]} for {pairs[1]}"
            )
    assert not wrong, "\n".join(wrong)


def assert_translated(graph, folder):
    """Runs the translation in ONNX Runtime, without compiling it."""
    path = graph.save(folder / "model.tflite")
    interpreter = Interpreter(prepare_model(path, {}).source.model)
    assert_same(interpreter.run(graph.feeds), by_litert(path, graph.feeds)[0])


def assert_on_device(graph, profile, folder):
    path = graph.save(folder / "model.tflite")
    with (
        temporary_bundle(path, load_profile(profile), {}, graph.feeds) as compiled,
        open_session(profile) as session,
    ):
        outputs = session.load(program_of(compiled.bundle)).run(graph.feeds)
    assert_same(outputs, by_litert(path, graph.feeds)[0])


def run_to_the_bit(graph, profile, folder, threads=1, least_values=5):
    """Even floats must be LiteRT's exactly. Gives each kernel's operators."""
    path, profile = graph.save(folder / "model.tflite"), load_profile(profile)
    is_host = profile.name == "host"
    with (
        temporary_bundle(path, profile, {}, graph.feeds, aot=not is_host) as compiled,
        reached(profile, DeviceRequest("local" if is_host else "qemu", aot=not is_host)) as device,
        device.open() as session,
    ):
        session.use_threads(threads)
        outputs = session.load(program_of(compiled.bundle)).run(graph.feeds)
    expected = by_litert(path, graph.feeds)[0]
    assert_same(outputs, expected)
    for name, wanted in expected.items():
        np.testing.assert_array_equal(outputs[name], wanted, name)
        assert len(np.unique(wanted)) >= least_values, name
    running = compiled.description.running
    return [" ".join(node.partition(":")[0] for node in call.nodes) for call, _ in running]
