"""State: an output that is an input of the next run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.quantization import Quantization
from deploykit.data.tensors import Array, Tensors, TensorSpec

Initial = Callable[[Tensors], Tensors]
"""Adds the initial state to a stream's first sample."""

GENERATOR = "deploykit.generator"
"""The variable of a model with random operators: two int64, a seed and the number of the run."""


@dataclass(frozen=True)
class Conversion:
    """From a state's output to its input, where the same bits would mean another number."""

    output: Quantization | None
    input: Quantization | None
    dtype: str
    """The input's."""

    def __call__(self, array: Array) -> Array:
        real = self.output.dequantized(array) if self.output else array
        return self.input.quantized(real) if self.input else real.astype(self.dtype)


@dataclass(frozen=True)
class State:
    """Positions count the arguments and results of `main`.

    A variable is no input or output of the model, and comes after those that are. So does the
    result of a conversion, which `output_index` then names.
    """

    input: str
    output: str
    input_index: int
    output_index: int
    initial_shape: tuple[int, ...]
    grows: bool = False
    """Whether its shape changes from run to run, as a key-value cache's does."""
    quantization: Quantization | None = None
    """Of the input."""
    conversion: Conversion | None = None

    def next_input(self, outputs: Tensors) -> Array:
        """On this machine. A device runs nodes that were added to the graph."""
        return self.conversion(outputs[self.output]) if self.conversion else outputs[self.output]


def zero_state(
    states: Sequence[State], inputs: Sequence[TensorSpec], given: Tensors
) -> dict[str, Array]:
    """The initial value of each state that is among the model's `inputs`, and is not `given`.

    A quantized one starts at its zero point. A size that it shares with a given input, such as the
    batch, follows that input.
    """
    sizes: dict[int | str, int] = {}
    for spec in inputs:
        if spec.name in given:
            pairs = zip(spec.shape, np.shape(given[spec.name]), strict=False)
            sizes |= {dim: size for dim, size in pairs if isinstance(dim, str)}
    zeros = {}
    for state in states:
        if state.input_index < len(inputs) and state.input not in given:
            spec = inputs[state.input_index]
            dims = zip(spec.shape, state.initial_shape, strict=True)
            shape = tuple(sizes.get(dim, size) for dim, size in dims)
            quantization = state.quantization
            zeros[spec.name] = (
                quantization.zeros(shape) if quantization else np.zeros(shape, spec.dtype)
            )
    return zeros


def carried(
    run: Callable[[Tensors], Tensors],
    samples: Iterable[Tensors],
    states: Sequence[State],
    initial: Initial,
) -> Iterator[tuple[Tensors, Tensors]]:
    """The inputs and outputs of each step of a stream on this machine."""
    state: Tensors | None = None
    for sample in samples:
        inputs = initial(sample) if state is None else {**state, **sample}
        outputs = run(inputs)
        state = {each.input: each.next_input(outputs) for each in states}
        yield inputs, outputs
