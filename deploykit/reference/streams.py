"""A stream on this machine: in the reference, and in the evaluations that judge rounding."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx

from deploykit.data.generation import is_mask
from deploykit.data.input_rules import InputRules
from deploykit.data.state import Initial, State, carried
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend import graphs
from deploykit.frontend.formats import Source
from deploykit.frontend.half_sums import with_half_sums_marked
from deploykit.frontend.loading import load_model
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.traits import traits_of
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
    if isinstance(source, Translated):
        yield from source.runtime.stream(stream, _states(rules, {}), rules.afresh)
        return
    variables: Tensors = {}
    pairs = variable_pairs(source) if isinstance(source, onnx.ModelProto) else {}
    if pairs and isinstance(source, onnx.ModelProto):
        source, variables = exposed(source)
    states = _states(rules, pairs)
    run = Reference(source, [*names, *pairs.values()]).run
    for _, outputs in carried(run, stream, states, lambda x: {**variables, **rules.afresh(x)}):
        yield {name: outputs[name] for name in names}


def _states(rules: InputRules, variables: Mapping[str, str]) -> list[State]:
    """The user's, and the reference's own variables. Those of a slid model are others."""
    users = [state for state in rules.states if state.input_index < len(rules.specs)]
    return users + [State(name, final, -1, -1, ()) for name, final in variables.items()]


class Replay:
    """A stream in one evaluation, which is run only as far as it is asked about."""

    def __init__(
        self, run: Run, skip: Run | None, stream: Stream, states: Sequence[State], initial: Initial
    ) -> None:
        """`skip` gives only the next state, for a step that nobody asks about."""
        self._run = run
        self._has_state = bool(states)
        self._wanted, numbers = -1, itertools.count()

        def step(inputs: Tensors) -> Tensors:
            return skip(inputs) if skip and next(numbers) != self._wanted else run(inputs)

        self._steps = enumerate(carried(step, stream, states, initial))

    def at(self, number: int, sample: Tensors) -> Tensors:
        """The outputs of that step, which must be later than the last one asked for."""
        if not self._has_state:
            return self._run(sample)
        self._wanted = number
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

    def __init__(self, source: Source, stream: Stream, half_sums: bool = False) -> None:
        self._source, self._half_sums = source, half_sums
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
        model = with_half_sums_marked(self.model) if lean and self._half_sums else self.model
        model = nudged(model, lean) if lean else model
        reference = Reference(model, [value.name for value in model.graph.output])
        return self._replay(reference.run, lean)

    def by_nodes(self, interpreter: Interpreter, compute: Compute) -> Replay:
        return self._replay(partial(interpreter.run, compute=compute))

    def _replay(self, run: Run, lean: int = 0) -> Replay:
        rules, variables = self._stream.rules, self._exposed[1]
        states = [_leaning(state, lean) for state in _states(rules, variable_pairs(self.model))]
        return Replay(
            run, self._skip, self._stream, states, lambda x: {**variables, **rules.afresh(x)}
        )

    @cached_property
    def _skip(self) -> Run | None:
        """A state that is only moved, as a window is, needs no evaluation of the whole model."""
        states = _states(self._stream.rules, variable_pairs(self.model))
        finals = list(dict.fromkeys(state.output for state in states))
        if not finals:
            return None
        graph = self.model.graph
        nodes = graphs.needed_nodes(graphs.sorted_nodes(graph), finals)
        if not all(traits_of(node.op_type).moves for node in nodes):
            return None
        read = {name for node in nodes for name in node.input}
        stored = [tensor for tensor in graph.initializer if tensor.name in read]
        outputs = [onnx.ValueInfoProto(name=name) for name in finals]
        part = onnx.helper.make_graph(nodes, "state", graph.input, outputs, stored)
        return Interpreter(onnx.ModelProto(opset_import=self.model.opset_import, graph=part)).run


def varied_stream(first: Tensors, rules: InputRules, steps: int) -> ListedStream:
    """A stream made of one valid sample, whose signals are shifted from step to step."""

    def shifted(array: Array, step: int) -> Array:
        return np.roll(array, 7 * step) if _is_signal(array) and array.size > 1 else array

    names = [spec.name for spec in rules.streamed]
    samples = [{n: shifted(first[n], k) for n in names} for k in range(steps)]
    for name, symbol in _masks_of_caches(first, rules).items():
        *rows, length = first[name].shape
        if symbol in rules.max_sizes:
            samples = samples[: rules.max_sizes[symbol] // length]
        for count, sample in enumerate(samples, 1):
            sample[name] = np.ones((*rows, count * length), first[name].dtype)
    return ListedStream(samples, rules)


def _masks_of_caches(first: Tensors, rules: InputRules) -> dict[str, str]:
    """The masks that cover a decoder's cache as well as its new tokens, and each one's length."""
    if not any(state.grows for state in rules.states):
        return {}
    sizes = [size for spec in rules.specs for size in spec.shape]
    others = [first[spec.name].shape[:2] for spec in rules.streamed if not is_mask(spec)]
    masks = {}
    for spec in filter(is_mask, rules.streamed):
        length, given = spec.shape[-1], first[spec.name]
        if isinstance(length, str) and sizes.count(length) == 1 and given.shape in others:
            masks[spec.name] = length
    return {name: length for name, length in masks.items() if first[name].size}


def with_fresh_rows(stream: ListedStream, pools: Tensors) -> ListedStream:
    """The stream with new values at each step for those inputs, drawn from the given ones.

    A few shifted rows would repeat, and so hide a window that is a step early or late.
    """
    random = np.random.default_rng(0)

    def drawn(pool: Array, shape: tuple[int, ...]) -> Array:
        first, second = (pool[random.integers(pool.size, size=shape)] for _ in range(2))
        if not _is_signal(pool):
            return first
        share = random.beta(0.5, 0.5, shape)
        between = share * first + (1 - share) * second
        return np.asarray(np.rint(between) if pool.dtype.kind in "iub" else between, pool.dtype)

    steps = (x | {name: drawn(pool, x[name].shape) for name, pool in pools.items()} for x in stream)
    return ListedStream(steps, stream.rules)


def _is_signal(array: Array) -> bool:
    """Wider integers are sizes, flags or masks more often than signals."""
    return array.dtype.kind not in "iub" or array.dtype.itemsize <= 2
