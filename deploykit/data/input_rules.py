"""What a model asks of the arrays that it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from deploykit.data.array_files import digest_of
from deploykit.data.state import State, zero_state
from deploykit.data.steps import Frame, Sound
from deploykit.data.tensors import (
    Array,
    Tensors,
    TensorSpec,
    format_shape,
    little_endian,
)
from deploykit.errors import InputError, suggest


@dataclass(frozen=True)
class InputRules:
    specs: Sequence[TensorSpec]
    states: Sequence[State] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    frozen: Mapping[str, str] = field(default_factory=dict)
    max_sizes: Mapping[str, int] = field(default_factory=dict)
    index_limits: Mapping[str, int] = field(default_factory=dict)
    frames: Mapping[str, Frame] = field(default_factory=dict)
    """The inputs that take a camera's frame."""
    sounds: Mapping[str, Sound] = field(default_factory=dict)
    """Those that take a microphone's samples."""

    @property
    def streamed(self) -> list[TensorSpec]:
        """The inputs that are no state, and so must be given for every run."""
        carried = {state.input for state in self.states}
        return [spec for spec in self.specs if spec.name not in carried]

    def checked(self, inputs: Tensors, origin: str) -> dict[str, Array]:
        """The arrays by the model's own names. A state may be left out."""
        inputs = live_inputs(inputs, self.aliases, self.frozen, origin)
        absent = {state.input for state in self.states} - inputs.keys()
        specs = [spec for spec in self.specs if spec.name not in absent]
        arrays = check_inputs(inputs, specs, self.max_sizes, origin)
        for name, limit in self.index_limits.items():
            values = arrays.get(name)
            if values is None or not values.size:
                continue
            if not -limit <= int(values.min()) <= int(values.max()) < limit:
                raise InputError(
                    f"{origin}: input '{name}' indexes a table of {limit} entries, but its values "
                    f"run from {values.min()} to {values.max()}"
                )
        return arrays

    def afresh(self, inputs: Tensors) -> dict[str, Array]:
        """Checked inputs, with the initial value of each state that they leave out."""
        arrays = {**inputs, **zero_state(self.states, self.specs, inputs)}
        return {spec.name: arrays[spec.name] for spec in self.specs}


def check_inputs(
    given: Tensors, specs: Sequence[TensorSpec], max_sizes: Mapping[str, int], origin: str
) -> dict[str, Array]:
    """The arrays in the model's order and in plain form. Nothing is cast or reshaped silently."""
    names = [spec.name for spec in specs]
    for name in given:
        if name not in names:
            raise InputError(f"{origin}: the model has no input '{name}'", suggest(name, names))
    if missing := [str(spec) for spec in specs if spec.name not in given]:
        raise InputError(f"{origin}: no value for input {', '.join(missing)}")
    arrays = {name: little_endian(np.asarray(given[name])) for name in names}
    sizes: dict[str, int] = {}
    for spec in specs:
        if (dtype := arrays[spec.name].dtype.name) != spec.dtype:
            raise InputError(
                f"{origin}: input '{spec.name}' has dtype {dtype}, "
                f"but the model takes {spec.dtype}",
                f"Convert it with array.astype('{spec.dtype}').",
            )
        match_shape(spec, arrays[spec.name].shape, sizes, origin)
    for symbol, size in sizes.items():
        if size > max_sizes.get(symbol, size):
            raise InputError(
                f"{origin}: dimension '{symbol}' is {size}, but the model takes at most "
                f"{max_sizes[symbol]}"
            )
    return arrays


def match_shape(spec: TensorSpec, shape: Sequence[int], sizes: dict[str, int], origin: str) -> None:
    fault = f"{origin}: input '{spec.name}' has shape {format_shape(shape)}"
    if len(shape) != len(spec.shape) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(spec.shape, shape, strict=True)
    ):
        raise InputError(f"{fault}, but the model takes {format_shape(spec.shape)}")
    for dim, size in zip(spec.shape, shape, strict=True):
        if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
            raise InputError(f"{fault}, but dimension '{dim}' is {sizes[dim]} elsewhere")


def live_inputs(
    given: Tensors, aliases: Mapping[str, str], frozen: Mapping[str, str], origin: str
) -> dict[str, Array]:
    """The arrays by the model's own names, less those that were frozen to the same value."""
    live = {}
    for called, array in given.items():
        name = aliases.get(called, called)
        if name in live:
            raise InputError(f"{origin}: input '{name}' is given under two names")
        if name not in frozen:
            live[name] = array
        elif digest_of(array) != frozen[name]:
            raise InputError(
                f"{origin}: input '{name}' was frozen by --const, to another value",
                "Leave it out, or build the model with this value.",
            )
    return live
