"""A stream on this machine: in the reference, and in the evaluations that judge rounding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx

from deploykit.data.input_rules import InputRules
from deploykit.data.state import State, carried
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.formats import Source
from deploykit.frontend.loading import load_model
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.translated import Translated
from deploykit.frontend.variables import exposed, variable_pairs
from deploykit.reference.interpreter import Compute, Interpreter
from deploykit.reference.onnx_runtimes import Reference
from deploykit.reference.rounding import nudged

Run = Callable[[Tensors], Tensors]

_NUDGE = 2.0**-15


class Stream(Protocol):
    """Checked samples, in order."""

    rules: InputRules

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[dict[str, Array]]: ...

    def name_of(self, number: int) -> str: ...


class ListedStream(list[dict[str, Array]]):
    """A short one, in memory."""

    def __init__(self, samples: Iterable[Tensors], rules: InputRules) -> None:
        super().__init__(map(dict, samples))
        self.rules = rules

    def name_of(self, number: int) -> str:
        return f"step {number}"


def reference_outputs(source: Source, names: Sequence[str], stream: Stream) -> Iterator[Tensors]:
    """The reference carries its own state. It raises ReferenceFailure at a step that it refuses."""
    rules = stream.rules
    states = [state for state in rules.states if state.input_index < len(rules.specs)]
    if isinstance(source, Translated):
        yield from source.runtime.stream(stream, states, rules.afresh)
        return
    variables: Tensors = {}
    pairs = variable_pairs(source) if isinstance(source, onnx.ModelProto) else {}
    if pairs and isinstance(source, onnx.ModelProto):
        source, variables = exposed(source)
    states += [State(name, final, -1, -1, ()) for name, final in pairs.items()]
    run = Reference(source, [*names, *pairs.values()]).run
    for _, outputs in carried(run, stream, states, lambda x: {**variables, **rules.afresh(x)}):
        yield {name: outputs[name] for name in names}


class Replay:
    """A stream in one evaluation, which is run only as far as it is asked about."""

    def __init__(self, run: Run, stream: Stream, variables: Tensors, lean: int = 0) -> None:
        rules = stream.rules
        states = [_leaning(state, lean) for state in rules.states]
        self._run = run
        self._has_state = bool(states)
        self._steps = enumerate(
            carried(run, stream, states, lambda x: {**variables, **rules.afresh(x)})
        )

    def at(self, number: int, sample: Tensors) -> Tensors:
        """The outputs of that step, which must be later than the last one asked for."""
        if not self._has_state:
            return self._run(sample)
        for step, (_, outputs) in self._steps:
            if step == number:
                return outputs
        raise ReferenceFailure("the evaluation failed at an earlier step")


def _leaning(state: State, sign: int) -> State:
    """Where a conversion rounds a computed float, its last bit can decide a step."""
    conversion = state.conversion
    if not sign or not conversion or conversion.output or not conversion.input:
        return state
    scales = tuple(scale * (1 + sign * _NUDGE) for scale in conversion.input.scales)
    leaning = replace(conversion, input=replace(conversion.input, scales=scales))
    return replace(state, conversion=leaning)


class Evaluations:
    """Starts replays of a stream, in a model as ONNX with its variables as state."""

    def __init__(self, source: Source, stream: Stream) -> None:
        self._source = source
        self._stream = stream

    @cached_property
    def _exposed(self) -> tuple[onnx.ModelProto, Tensors]:
        source = self._source
        if isinstance(source, Path):
            return load_model(source), {}
        return exposed(source.model if isinstance(source, Translated) else source)

    @property
    def model(self) -> onnx.ModelProto:
        return self._exposed[0]

    def in_reference(self, lean: int) -> Replay:
        """With every rounding leaning up for 1, down for -1, and as it is for 0."""
        model = nudged(self.model, lean) if lean else self.model
        reference = Reference(model, [value.name for value in model.graph.output])
        return Replay(reference.run, self._stream, self._exposed[1], lean)

    def by_nodes(self, interpreter: Interpreter, compute: Compute) -> Replay:
        return Replay(partial(interpreter.run, compute=compute), self._stream, self._exposed[1])


def varied_stream(first: Tensors, rules: InputRules, steps: int) -> ListedStream:
    """A stream made of one valid sample, whose signals are shifted from step to step."""

    def shifted(array: Array, step: int) -> Array:
        # Wider integers are sizes, flags or masks more often than signals.
        is_signal = array.dtype.kind not in "iub" or array.dtype.itemsize <= 2
        return np.roll(array, 7 * step) if is_signal and array.size > 1 else array

    names = [spec.name for spec in rules.streamed]
    return ListedStream(({n: shifted(first[n], k) for n in names} for k in range(steps)), rules)
