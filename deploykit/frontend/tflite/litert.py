"""Runs a TFLite file in LiteRT's reference kernels.

Each run or stream has a process of its own: LiteRT aborts on some inputs, and keeps state.
"""

import pickle
import re
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

import numpy as np

from deploykit.data.quantization import Ends
from deploykit.data.state import Initial, State, carried
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.tflite.file import Signature, read_file, unpacked
from deploykit.frontend.tflite.in_floats import in_steps, model_in_floats, real_values
from deploykit.frontend.tflite.schema import operator_name, packed, schema
from deploykit.support import progress
from deploykit.support.isolation import ChildCrash, isolated
from deploykit.support.terminal import one_line

LITERT = "LiteRT"
MAX_SECONDS = 600
"""For one run, since a WHILE may never end."""

_USUAL_KERNELS_NOTE = (
    "LiteRT's usual kernels were the reference, since its reference kernel for "
    "LOCAL_RESPONSE_NORMALIZATION leaves a channel out of each window."
)

Invoker = Callable[[Tensors, Mapping[str, int]], dict[str, Array]]
"""Runs a model on its inputs, and gives the tensors with those indices."""
_Result = TypeVar("_Result")


class LiteRt:
    name = LITERT

    def __init__(
        self,
        content: bytes,
        signature: Signature,
        frozen: Tensors,
        outputs: Mapping[str, int],
        results: Mapping[str, int],
    ) -> None:
        """`outputs` and `results` give the index of a tensor for each name in the translation."""
        self._content = content
        self._signature = signature
        self._frozen = frozen
        self._outputs = outputs
        self._results = results
        self._is_loadable = False
        # An output that shares an input's name has another in the translation.
        tensors = {tensor.index: tensor for tensor in signature.outputs.values()}
        ends = signature.inputs | {name: tensors[index] for name, index in outputs.items()}
        self.quantized_ends: Ends = {
            name: [tensor.quantization]
            for name, tensor in ends.items()
            if tensor.is_quantized and 0 < tensor.scales[0] < np.inf
        }
        self.notes = [_USUAL_KERNELS_NOTE] if _needs_usual_kernels(content) else []

    def run(self, inputs: Tensors) -> dict[str, Array]:
        return self._tensors(inputs, self._outputs)

    def values(self, inputs: Tensors) -> dict[str, Array]:
        return self._tensors(inputs, self._results)

    def by_floats(self, name: str, inputs: Tensors) -> Array:
        subgraph = read_file(self._content).subgraph(self._signature.subgraph)
        result = subgraph.tensors[self._results[name]]
        (operator,) = (each for each in subgraph.operators if result in each.outputs)
        first = operator.inputs[0]
        if not (
            first
            and any(t and t.is_quantized for t in operator.inputs)
            and operator.outputs == [result]
        ):
            raise ReferenceFailure(f"{operator.name} has no counterpart in floats")
        tensors = [*filter(None, operator.inputs), result]
        computed = {str(t.index): t.index for t in tensors if t.data is None}
        found = self._tensors(inputs, computed)
        values = {t: found[str(t.index)] if t.data is None else t.data for t in tensors}
        model = model_in_floats(self._content, self._signature.subgraph, operator, values)
        (real,) = run_plainly((model, real_values(first, values[first])))
        return in_steps(result, real)

    def stream(
        self, samples: Iterable[Tensors], states: Sequence[State], initial: Initial
    ) -> Iterator[Tensors]:
        """One process runs every step, and leaves the outputs in a file."""
        self._make_loadable()

        def run_all(file: IO[bytes]) -> None:
            invoke = self._invoker()

            def run(inputs: Tensors) -> Tensors:
                signal.alarm(MAX_SECONDS)
                return invoke({**inputs, **self._frozen}, self._outputs)

            for _, outputs in carried(run, samples, states, initial):
                pickle.dump(outputs, file)
                file.flush()

        with tempfile.TemporaryFile() as file:
            failure = None
            try:
                with progress.step(f"Running the samples in {self.name}"):
                    _guarded(lambda: run_all(file), self.name)
            except ReferenceFailure as error:
                failure = error
            file.seek(0)
            with suppress(EOFError):
                while True:
                    yield pickle.load(file)
        if failure:
            raise failure

    def _make_loadable(self) -> None:
        if not self._is_loadable:
            self._content, notes = _loadable(self._content)
            self.notes += notes
            self._is_loadable = True

    def _tensors(self, inputs: Tensors, wanted: Mapping[str, int]) -> dict[str, Array]:
        self._make_loadable()
        return _guarded(lambda: self._invoker()({**inputs, **self._frozen}, wanted), self.name)

    def _invoker(self) -> Invoker:
        """It keeps the file's variables from one call to the next."""
        return partial(_invoke, _interpreter(self._content), self._signature)


def why_refused(content: bytes) -> str | None:
    """What LiteRT says of a file that it cannot get ready to run."""
    try:
        mended = _loadable(content)[0]
        _guarded(lambda: _interpreter(mended).allocate_tensors())
    except ReferenceFailure as failure:
        return str(failure)
    return None


def run_plainly(*runs: tuple[bytes, Array]) -> list[Array]:
    """For models of one input and one output, each with that input."""

    def run(content: bytes, array: Array) -> Array:
        interpreter = _interpreter(content)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], array)
        interpreter.invoke()
        return np.asarray(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))

    return _guarded(lambda: [run(*each) for each in runs])


def _loadable(content: bytes) -> tuple[bytes, list[str]]:
    """The file or, with a note, a copy in which two fields that change no number are mended."""

    def load(candidate: bytes) -> None:
        _guarded(lambda: _interpreter(candidate) is None)

    try:
        load(content)
    except ReferenceFailure as failure:
        mended = _mended(content)
        load(mended)
        return mended, [
            f"LiteRT's reference kernels refuse the file as it is ({failure}). They ran a copy "
            "with the lowest operator versions, and a quantized_dimension of 0 for vectors."
        ]
    return content, []


def _mended(content: bytes) -> bytes:
    model = unpacked(content)
    # The reference kernels are registered for fewer versions than they implement.
    for code in model.operatorCodes or ():
        code.version = 2 if operator_name(code) == "BROADCAST_TO" else 1
    # Early converters gave a bias the axis of its filter.
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors or ():
            if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
                tensor.quantization.quantizedDimension = 0
    return packed(model)


def _needs_usual_kernels(content: bytes) -> bool:
    root = schema().Model.GetRootAs(content, 0)
    codes = map(root.OperatorCodes, range(root.OperatorCodesLength()))
    names = (operator_name(schema().OperatorCodeT.InitFromObj(code)) for code in codes)
    return "LOCAL_RESPONSE_NORMALIZATION" in names


def _interpreter(content: bytes) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF
    if _needs_usual_kernels(content):
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(
        model_content=content,
        num_threads=1,
        experimental_op_resolver_type=kernels,
        experimental_preserve_all_tensors=True,
    )


def _invoke(
    interpreter: Any, signature: Signature, inputs: Tensors, wanted: Mapping[str, int]
) -> dict[str, Array]:
    arrays = {name: np.array(inputs[name], order="C") for name in signature.inputs}
    if signature.subgraph:
        interpreter.get_signature_runner(signature.key)(**arrays)
    else:
        for name, tensor in signature.inputs.items():
            if arrays[name].shape != tuple(
                interpreter._get_tensor_details(tensor.index, 0)["shape"]
            ):
                interpreter.resize_tensor_input(tensor.index, arrays[name].shape)
        # With the same sizes as before, this leaves the variables as they are.
        interpreter.allocate_tensors()
        _clear_outputs(interpreter)
        for name, tensor in signature.inputs.items():
            interpreter.set_tensor(tensor.index, arrays[name])
        interpreter.invoke()
        _check_windows_fit(interpreter)
    return {name: _read(interpreter, index, signature.subgraph) for name, index in wanted.items()}


def _clear_outputs(interpreter: Any) -> None:
    """TFLite_Detection_PostProcess leaves the rows after its last detection as it found them."""
    for operator in interpreter._get_ops_details():
        if operator["op_name"] == "TFLite_Detection_PostProcess":
            for index in operator["outputs"]:
                interpreter.tensor(index)().fill(0)


def _check_windows_fit(interpreter: Any) -> None:
    """LiteRT goes on with an empty tensor, which would make a case that compares nothing."""
    for operator in interpreter._get_ops_details():
        name = operator["op_name"]
        if "CONV_" in name or "POOL_" in name:
            shape = interpreter._get_tensor_details(operator["outputs"][0], 0)["shape"]
            if min(shape[1:], default=1) < 1:
                raise ValueError(
                    f"the input of {name}:{operator['index']} is smaller than its window"
                )


def _read(interpreter: Any, index: int, subgraph: int) -> Array:
    details = interpreter._get_tensor_details(index, subgraph)
    if 0 in details["shape"]:
        # It has no memory, which get_tensor takes for an error.
        return np.zeros(details["shape"], details["dtype"])
    return np.asarray(interpreter.get_tensor(index, subgraph))


def _guarded(function: Callable[[], _Result], name: str = LITERT) -> _Result:
    def limited() -> _Result:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(MAX_SECONDS)
        return function()

    try:
        return isolated(limited)
    except ChildCrash as crash:
        is_late = crash.cause == "SIGALRM"
        cause = f"ran for {MAX_SECONDS} s" if is_late else f"crashed ({crash.cause})"
        raise ReferenceFailure(f"{name} {cause}") from crash
    except (RuntimeError, MemoryError) as error:
        cause = str(error).partition("Error: ")[2].strip() or type(error).__name__
        # It runs its messages together, one for each tensor.
        first = re.split(r"\n|(?<=\.)(?=[A-Z])", cause)[0].removesuffix(".")
        raise ReferenceFailure(f"{name}: {one_line(first)}") from error
