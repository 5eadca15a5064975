"""Runs a pipeline's parts on this machine: to learn what a model gives, and around LiteRT."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx

from deploykit.data.quantization import Ends
from deploykit.data.state import Initial, State
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.own_operators import in_standard_operators
from deploykit.frontend.runner import ReferenceFailure, import_onnx_runtime
from deploykit.frontend.translated import OwnRuntime
from deploykit.frontend.variables import exposed, variable_pairs


@dataclass
class Part:
    """A graph in ONNX Runtime, which loads it when it is first run."""

    model: onnx.ModelProto

    def run(self, values: Tensors) -> dict[str, Array]:
        """Those of the `values` that it does not take are passed over."""
        graph = self.model.graph
        names = [value.name for value in graph.output]
        given = {value.name: values[value.name] for value in graph.input if value.name in values}
        try:
            return dict(zip(names, self._session.run(names, given), strict=True)) if names else {}
        except Exception as error:  # It has no common base class for its errors.
            raise ReferenceFailure(f"ONNX Runtime: {str(error).splitlines()[0]}") from error

    def stream(self, samples: Iterable[Tensors]) -> Iterator[tuple[Tensors, Tensors]]:
        """Each sample with its results. Variables are carried from one to the next."""
        pairs = variable_pairs(self.model)
        part, state = self._with_variables
        for sample in samples:
            results = part.run({**sample, **state})
            state = {name: results[final] for name, final in pairs.items()}
            yield sample, {value.name: results[value.name] for value in self.model.graph.output}

    @cached_property
    def _with_variables(self) -> tuple["Part", dict[str, Array]]:
        model, initial = exposed(self.model)
        return Part(model) if initial else self, initial

    @cached_property
    def _session(self) -> Any:
        onnxruntime = import_onnx_runtime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        content = in_standard_operators(self.model).SerializeToString()
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


class RuntimeWithSteps:
    """A format's own runtime runs the user's file, and ONNX Runtime the steps around it."""

    def __init__(
        self, runtime: OwnRuntime, before: Part, after: Part, renamed: Mapping[str, str]
    ) -> None:
        """`renamed` has the pipeline's name for each of the file's values that has another."""
        self._runtime, self._before, self._after = runtime, before, after
        self._renamed = renamed
        self._own_names = {new: old for old, new in renamed.items()}
        self.name, self.notes = runtime.name, runtime.notes
        self.quantized_ends: Ends = {
            name: found for name, found in runtime.quantized_ends.items() if name not in renamed
        }

    def run(self, inputs: Tensors) -> dict[str, Array]:
        return self._finished(self._runtime.run(self._prepared(inputs)))

    def values(self, inputs: Tensors) -> dict[str, Array]:
        return self._in_pipeline(self._runtime.values(self._prepared(inputs)))

    def by_floats(self, name: str, inputs: Tensors) -> Array:
        return self._runtime.by_floats(self._own_names.get(name, name), self._prepared(inputs))

    def stream(
        self, samples: Iterable[Tensors], states: Sequence[State], initial: Initial
    ) -> Iterator[Tensors]:
        prepared = itertools.starmap(self._with_made, self._before.stream(samples))
        return map(self._finished, self._runtime.stream(prepared, states, initial))

    def _prepared(self, inputs: Tensors) -> Tensors:
        return self._with_made(inputs, self._before.run(inputs))

    def _with_made(self, inputs: Tensors, made: Tensors) -> Tensors:
        return {**inputs, **{self._own_names[name]: array for name, array in made.items()}}

    def _finished(self, outputs: Tensors) -> dict[str, Array]:
        return self._after.run(self._in_pipeline(outputs))

    def _in_pipeline(self, values: Tensors) -> dict[str, Array]:
        return {self._renamed.get(name, name): array for name, array in values.items()}
