"""The independent answer: the user's own file, run by code that shares nothing with TVM."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.graphs import all_nodes
from deploykit.frontend.loading import load_model
from deploykit.frontend.own_operators import has_own_operators, in_standard_operators
from deploykit.frontend.runner import ReferenceFailure, import_onnx_runtime
from deploykit.reference.block_rounding import has_accuracy_levels, with_rounding_spelled_out
from deploykit.reference.signedness import has_byte_products, without_mixed_signs

__all__ = ["ONNX_REFERENCE", "ONNX_RUNTIME", "Reference", "import_onnx_runtime"]

ONNX_RUNTIME = "ONNX Runtime"
ONNX_REFERENCE = "onnx.reference"

# Each thread sums its share of the trees, or quantizes its share of the batch.
_DEPEND_ON_THREADS = ("TreeEnsemble", "DynamicQuantizeLSTM")

_Run = Callable[[Sequence[str], dict[str, Array]], Any]


class Reference:
    """ONNX Runtime or, where that cannot load the model, onnx.reference."""

    def __init__(
        self,
        model: Path | onnx.ModelProto,
        output_names: Sequence[str],
        evaluator: str | None = None,
        threads: int = 0,
    ) -> None:
        """`evaluator` allows only one of the two. With no `threads`, it uses every core."""
        self._output_names = list(output_names)
        faults = []
        for name in [evaluator] if evaluator else [ONNX_RUNTIME, ONNX_REFERENCE]:
            self.name = name
            try:
                is_runtime = name == ONNX_RUNTIME
                self._run = _onnx_runtime(model, threads) if is_runtime else _onnx_reference(model)
                return
            except Exception as error:  # Neither has a common base class for its errors.
                faults.append(f"{name}: {_first_line(error)}")
        raise ReferenceFailure("; ".join(faults))

    def run(self, inputs: Tensors) -> dict[str, Array]:
        try:
            outputs = self._run(self._output_names, dict(inputs))
            for output in outputs:
                if output is None or isinstance(output, (list, dict)):
                    raise TypeError("a result is not a tensor")
        except Exception as error:
            raise ReferenceFailure(f"{self.name}: {_first_line(error)}") from error
        return dict(zip(self._output_names, map(np.asarray, outputs), strict=True))


def _onnx_runtime(model: Path | onnx.ModelProto, threads: int) -> _Run:
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    stored = onnx.load_model_from_string(model.read_bytes()) if isinstance(model, Path) else model
    is_serial = any(node.op_type.startswith(_DEPEND_ON_THREADS) for node in all_nodes(stored))
    options.intra_op_num_threads = 1 if is_serial else threads
    # The graph as written: some of its optimisations are approximations.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        _source(model, stored), options, ["CPUExecutionProvider"], enable_fallback=False
    )
    if any("bfloat16" in value.type for value in session.get_inputs() + session.get_outputs()):
        raise TypeError("its Python API cannot pass bfloat16")
    run: _Run = session.run
    return run


def _source(model: Path | onnx.ModelProto, stored: onnx.ModelProto) -> str | bytes:
    """`stored` may lack the model's external data."""
    tests = has_accuracy_levels, has_byte_products, has_own_operators
    if isinstance(model, Path) and not any(is_rewritten(stored) for is_rewritten in tests):
        return str(model)
    model = _standard(model)
    if has_accuracy_levels(model):
        model = with_rounding_spelled_out(model)
    return (without_mixed_signs(model) if has_byte_products(model) else model).SerializeToString()


def _standard(model: Path | onnx.ModelProto) -> onnx.ModelProto:
    model = load_model(model) if isinstance(model, Path) else model
    return in_standard_operators(model) if has_own_operators(model) else model


def _onnx_reference(model: Path | onnx.ModelProto) -> _Run:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(_standard(model))

    def run(names: Sequence[str], inputs: dict[str, Array]) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return evaluator.run(list(names), inputs)

    return run


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
