"""State: an output that is an input of the next run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array, Tensors, TensorSpec

Initial = Callable[[Tensors], Tensors]
"""Adds the initial state to a stream's first sample."""


@dataclass(frozen=True)
class State:
    """Positions count the arguments and results of `main`.

    A TFLite variable is no input or output of the model, and comes after those that are.
    """

    input: str
    output: str
    input_index: int
    output_index: int
    initial_shape: tuple[int, ...]
    grows: bool = False
    """Whether its shape changes from run to run, as a key-value cache's does."""


def zero_state(
    states: Sequence[State], inputs: Sequence[TensorSpec], given: Tensors
) -> dict[str, Array]:
    """The initial value of each state that is among the model's `inputs`, and is not `given`.

    A size that it shares with a given input, such as the batch, follows that input.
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
            zeros[spec.name] = np.zeros([sizes.get(dim, size) for dim, size in dims], spec.dtype)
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
        state = {each.input: outputs[each.output] for each in states}
        yield inputs, outputs
