"""Checks the pairs that `--state` names, prepares a model for them, and suggests likely ones."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx

from deploykit.data.aliases import by_own_name
from deploykit.data.state import State
from deploykit.data.tensors import TensorSpec
from deploykit.data.wildcards import is_pattern, matches, merged
from deploykit.errors import InputError, suggest
from deploykit.frontend import graphs
from deploykit.frontend.inferred_shapes import ANY_RANK
from deploykit.frontend.preparation import Graph, Model
from deploykit.frontend.state_conversion import (
    converted_name,
    input_quantization,
    needed_conversion,
    with_conversions,
)
from deploykit.frontend.traits import traits_of
from deploykit.frontend.variables import variable_pairs, variables_of, with_variables

_MOVES = (
    *("Cast", "DequantizeLinear", "Gather", "Identity", "QuantizeLinear", "Requantize", "Reshape"),
    *("Slice", "Split", "Squeeze", "Transpose"),
)
# What tells the two ends of a state apart in exporters' names.
_MARKERS = {
    *("in", "input", "old", "past", "prev", "previous", "init", "initial"),
    *("out", "output", "new", "next", "present", "final", "updated", "n"),
}
_STATE_WORDS = re.compile("state|cache|hidden|cell|memory|past|context")
_MOST_SPELLED_OUT = 4


def with_state(model: Model, given: Mapping[str, str]) -> tuple[Model, dict[str, str]]:
    """The model with all that a device must carry as inputs and outputs, and the user's pairs."""
    pairs = named_pairs(model.graph, given)
    model = with_variables(model)
    return replace(model, graph=with_conversions(model.graph, pairs)), pairs


def named_pairs(graph: Graph, given: Mapping[str, str]) -> dict[str, str]:
    """By the model's own names, with each * spelled out."""
    inputs, outputs = [spec.name for spec in graph.inputs], graph.output_names
    aliases = graph.input_aliases
    patterns = [name for name in given if is_pattern(name, [*inputs, *aliases])]
    pairs = by_own_name({n: o for n, o in given.items() if n not in patterns}, aliases, "--state")
    by_pattern = {}
    for pattern in patterns:
        fitting = matches(pattern, inputs) or matches(pattern, aliases)
        if not fitting:
            raise InputError(f"--state: no input is like '{pattern}'", suggest(pattern, inputs))
        own = {aliases.get(name, name): texts for name, texts in fitting.items()}
        by_pattern[pattern] = {
            name: _output_like(given[pattern], name, texts, outputs)
            for name, texts in own.items()
            if name not in pairs
        }
        if len(set(by_pattern[pattern].values())) < len(by_pattern[pattern]):
            raise InputError(
                f"--state {pattern}={given[pattern]}: one output would feed several inputs",
                "Write a * on both sides, just before the text that they share.",
            )
    pairs = merged(pairs, by_pattern, "--state")
    check_names(pairs, inputs, outputs)
    return pairs


def _output_like(pattern: str, name: str, texts: Sequence[str], outputs: Sequence[str]) -> str:
    """The one whose * stands for the same text as in the input's name, or else for most of its end.

    So 'past*=present*' pairs past_key_values.0.key with present.0.key.
    """
    fitting = matches(pattern, outputs)
    found = [output for output, own in fitting.items() if own == texts]
    if not found:
        words = _words("/".join(texts))
        endings = {output: _words("/".join(own)) for output, own in fitting.items()}
        lengths = {o: len(end) for o, end in endings.items() if end and words[-len(end) :] == end}
        found = [output for output in lengths if lengths[output] == max(lengths.values())]
    if len(found) != 1:
        count = "several outputs" if found else "no output"
        raise InputError(
            f"--state: input '{name}' pairs with {count} like '{pattern}'",
            "Each * must stand for the same text on both sides. A pair may be spelled out as well.",
        )
    return found[0]


def check_names(pairs: Mapping[str, str], inputs: Sequence[str], outputs: Sequence[str]) -> None:
    for name, output in pairs.items():
        if name not in inputs:
            is_reversed = name in outputs and output in inputs
            hint = "Write it as INPUT=OUTPUT." if is_reversed else suggest(name, inputs)
            raise InputError(f"--state: the model has no input '{name}'", hint)
        if output not in outputs:
            hint = suggest(output, outputs)
            raise InputError(f"--state: the model has no output '{output}'", hint)


def states_of(
    graph: Graph, outputs: Sequence[TensorSpec], pairs: Mapping[str, str]
) -> tuple[State, ...]:
    """The user's `pairs`, and then the graph's variables. `outputs` has each of its outputs.

    Ends that differ fit each other only after `with_conversions`.
    """
    inputs = graph.inputs
    input_names, output_names = [spec.name for spec in inputs], [spec.name for spec in outputs]
    check_names(pairs, input_names, output_names)
    variables = variable_pairs(graph.proto) if variables_of(graph) else {}
    pairs = {**pairs, **variables}
    shared = {dim for spec in inputs if spec.name not in pairs for dim in spec.shape}
    states = []
    for name, output_name in pairs.items():
        positions = input_names.index(name), output_names.index(output_name)
        spec, output = inputs[positions[0]], outputs[positions[1]]
        conversion = None
        if converted_name(name) in output_names:
            conversion = needed_conversion(graph, spec, output)
            positions = positions[0], output_names.index(converted_name(name))
            output = replace(output, dtype=spec.dtype)
        if name in variables and not _can_feed(output, spec):
            raise InputError(f"a variable changes its shape, from {spec} to {output}")
        if not _can_feed(output, spec):
            raise InputError(
                f"--state: output {output} cannot be the next run's input {spec}",
                "A state that grows needs a free size, which --shape must not fix.",
            )
        growing = _growing_axes(graph, spec, output, shared)
        shape = tuple(
            dim if isinstance(dim, int) else 0 if axis in growing else 1
            for axis, dim in enumerate(spec.shape)
        )
        quantization = input_quantization(graph, spec)
        states.append(
            State(name, output_name, *positions, shape, bool(growing), quantization, conversion)
        )
    return tuple(states)


def likely_pairs(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Inputs and outputs that fit, and that are named alike or come in the same order."""
    fitting = {spec.name: [o.name for o in outputs if _can_feed(o, spec)] for spec in inputs}
    pairs: dict[str, str] = {}
    for position, spec in enumerate(inputs):
        free = [name for name in fitting[spec.name] if name not in pairs.values()]
        alike = [name for name in free if _stem(spec.name) in _stems(name)]
        is_named = bool(_STATE_WORDS.search(spec.name.lower()))
        # The first input and output are the stream's own, unless their names say otherwise.
        later = [name for name in free if name != outputs[0].name]
        if len(alike) == 1 and (position or is_named or len(inputs) > 1):
            pairs[spec.name] = alike[0]
        elif len(later) == 1 and is_named:
            pairs[spec.name] = later[0]
    for spec in inputs[1:]:
        rivals = [o.name for o in inputs[1:] if fitting[o.name] == fitting[spec.name]]
        rivals = [name for name in rivals if name not in pairs]
        later = [n for n in fitting[spec.name] if n not in (outputs[0].name, *pairs.values())]
        # Beside a first input of its own shape, one with a telling name is a second operand.
        is_operand = fitting[spec.name] == fitting[inputs[0].name] and not spec.name[-1:].isdigit()
        if spec.shape[1:] and len(rivals) == len(later) and not is_operand:
            pairs |= zip(rivals, later, strict=True)
    return {spec.name: pairs[spec.name] for spec in inputs if spec.name in pairs}


def likely_state_notes(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> list[str]:
    """For a model that was given no --state."""
    if not (likely := likely_pairs(inputs, outputs)):
        return []
    flags = state_flags(likely, inputs, outputs)
    return [f"The model seems to have state. To carry it, give {flags}"]


def state_flags(
    pairs: Mapping[str, str], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> str:
    """Many pairs become one pattern, if that stands for just those."""
    if len(pairs) > _MOST_SPELLED_OUT:
        starts = map(os.path.commonprefix, ([*pairs], [*pairs.values()]))
        given, made = (f"{start}*" for start in starts)
        fitting, names = matches(given, [spec.name for spec in inputs]), [o.name for o in outputs]
        with suppress(InputError):
            if {n: _output_like(made, n, texts, names) for n, texts in fitting.items()} == pairs:
                pairs = {given: made}
    return " ".join(f"--state {shlex.quote(f'{name}={output}')}" for name, output in pairs.items())


def _can_feed(output: TensorSpec, spec: TensorSpec) -> bool:
    if output.dtype != spec.dtype:
        return False
    if output.shape == ANY_RANK:
        return True
    return len(output.shape) == len(spec.shape) and all(
        a == b or isinstance(a, str) or isinstance(b, str)
        for a, b in zip(output.shape, spec.shape, strict=True)
    )


def _growing_axes(
    graph: Graph, spec: TensorSpec, output: TensorSpec, shared: set[int | str]
) -> list[int]:
    """The free axes of a state that a run does not hand on as they came, if it is appended to."""
    changing = [
        axis
        for axis, dim in enumerate(spec.shape)
        if isinstance(dim, str) and dim not in shared and output.shape[axis : axis + 1] != (dim,)
    ]
    if not changing or not _is_appended_to(graph.proto.graph, spec.name):
        return []
    # Of several, the first is a batch that has no name.
    return [axis for axis in changing if axis] or changing


def _is_appended_to(graph: onnx.GraphProto, name: str) -> bool:
    moved = {name}
    for node in graphs.nested_nodes(graph.node):
        if moved.intersection(node.input):
            is_attention = traits_of(node.op_type).family == "attention"
            if is_attention or node.op_type in ("Concat", "QLinearConcat"):
                return True
            if node.op_type in _MOVES and node.input[0] in moved:
                moved.update(node.output)
    return False


def _words(name: str) -> list[str]:
    name = name.replace("past_key_values", "past")
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def _stem(name: str) -> tuple[str, ...]:
    """The words of a name, less those that say which end of a state it is."""
    words = tuple(word for word in _words(name) if word not in _MARKERS)
    # As in h0. A mere number, as in input_1, says nothing.
    words = words[:1] if words[1:] == ("0",) and len(words[0]) == 1 else words
    return () if all(word.isdecimal() for word in words) else words


def _stems(output: str) -> set[tuple[str, ...]]:
    """Those of the inputs that an output may continue: 'hn' and 'h1' continue 'h'."""
    stem = _stem(output)
    if not stem:
        return set()
    stems = {stem, (*stem[:-1], stem[-1].removesuffix("n"))}
    return stems | {stem[:1]} if stem[1:] == ("1",) else stems
