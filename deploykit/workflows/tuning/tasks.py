"""Cuts a model into tasks: for each site, one layer as a small model with its real inputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from deploykit.compiler.calls import KernelCall
from deploykit.compiler.lowering.provenance import HeldValue
from deploykit.compiler.program import Description
from deploykit.compiler.tuning.choices import decided
from deploykit.data.tensors import Tensors, TensorSpec
from deploykit.frontend.pieces import Cutter, Piece
from deploykit.frontend.preparation import Model, split_model
from deploykit.reference.onnx_runtimes import Reference

_DIRECT_KNOBS = ("crosses_lines", "piece_kb", "panels_outside")


@dataclass(frozen=True, eq=False)
class Task:
    key: str
    nodes: tuple[str, ...]
    share: float
    knobs: tuple[str, ...]
    is_winograd: bool
    """Whether its default schedule is Winograd's."""
    model: Model
    inputs: Tensors

    def without(self, knob: str) -> "Task":
        return replace(self, knobs=tuple(other for other in self.knobs if other != knob))

    def in_effect(self, choices: dict[str, int]) -> dict[str, int]:
        """The choices, without those that the method in use ignores."""
        is_winograd = decided(choices.get("winograd", 0), self.is_winograd)
        ignored = set(_DIRECT_KNOBS) if is_winograd else set()
        if is_winograd == self.is_winograd:
            ignored.add("winograd")
        return {knob: value for knob, value in choices.items() if knob not in ignored}


def cost_by_site(found: Description, costs: Sequence[float]) -> dict[str, float]:
    """Adds up the costs of each site's kernels. `costs` has one for each running kernel."""
    totals: dict[str, float] = defaultdict(float)
    for (kernel, _), cost in zip(found.running, costs, strict=True):
        if key := _site_of(kernel, found):
            totals[key] += cost
    return totals


def make_tasks(
    model: Model, found: Description, costs: Sequence[float], inputs: Tensors
) -> list[Task]:
    """A task for each site that can be tuned, the costliest first.

    Raises ReferenceFailure if the layers' inputs cannot be computed.
    """
    cutter = Cutter(model.graph)
    held = {s.name: HeldValue(s, tuple(range(len(s.shape)))) for s in model.graph.inputs}
    for _, origin in found.running:
        for value in filter(None, origin.results):
            held.setdefault(value.spec.name, value)
    layers = _tunable_layers(model, found)
    needed = [name for layer in layers.values() for name in layer.piece.inputs]
    wanted = [name for name in dict.fromkeys(needed) if name not in inputs]
    values = dict(inputs)
    if wanted:
        whole = cutter.cut(wanted, inputs)
        specs = [held[name].spec for name in whole.inputs]
        reference = Reference(cutter.model(whole, specs, model.weights), wanted)
        values |= reference.run({name: inputs[name] for name in whole.inputs})
    site_costs = cost_by_site(found, costs)
    tasks = []
    for key, layer in layers.items():
        layer_model, layer_inputs = _as_stored(cutter, layer.piece, held, model, values)
        task = Task(
            key=key,
            nodes=tuple(name for name, site in found.sites.items() if site.key == key),
            share=site_costs[key] / (sum(costs) or 1),
            knobs=layer.knobs,
            is_winograd=layer.schedule == "winograd",
            model=layer_model,
            inputs=layer_inputs,
        )
        tasks.append(task)
    return sorted(tasks, key=lambda task: -task.share)


@dataclass(frozen=True)
class _Layer:
    piece: Piece
    knobs: tuple[str, ...]
    schedule: str


def _tunable_layers(model: Model, found: Description) -> dict[str, _Layer]:
    """The first layer of each site whose schedule has parameters."""
    pieces = list(filter(None, found.pieces(model.graph)))
    layers: dict[str, _Layer] = {}
    for kernel, _ in found.running:
        key = _site_of(kernel, found)
        if not key or key in layers or kernel.schedule not in found.tunable:
            continue
        node = next(name for name in kernel.nodes if name in found.sites)
        knobs = found.tunable[kernel.schedule]
        if kernel.schedule in ("tiled", "winograd") and found.sites[node].may_be_winograd:
            knobs = ("winograd", *found.tunable["tiled"])
        if piece := next((p for p in pieces if node in (n.name for n in p.nodes)), None):
            layers[key] = _Layer(piece, knobs, kernel.schedule)
    return layers


def _site_of(kernel: KernelCall, found: Description) -> str | None:
    return next((found.sites[name].key for name in kernel.nodes if name in found.sites), None)


def _as_stored(
    cutter: Cutter, piece: Piece, held: dict[str, HeldValue], model: Model, values: Tensors
) -> tuple[Model, Tensors]:
    """The piece as a model, and its inputs, laid out as in the whole so that none is moved."""

    def transpose(source: str, result: str, perm: Sequence[int]) -> onnx.NodeProto:
        if not perm:
            return onnx.helper.make_node("Identity", [source], [result])
        return onnx.helper.make_node("Transpose", [source], [result], perm=perm)

    specs = []
    given = {}
    nodes = list(piece.nodes)
    for name in piece.inputs:
        spec = held[name].spec
        order = held[name].order
        stored = f"{name} as stored"
        shape = tuple(f"{name}[{a}]" if spec.shape[a] == "?" else spec.shape[a] for a in order)
        specs.append(TensorSpec(stored, spec.dtype, shape))
        given[stored] = np.asarray(values[name].transpose(order), order="C")
        nodes.insert(0, transpose(stored, name, np.argsort(order).tolist()))
    nodes += [transpose(name, f"{name} as stored", held[name].order) for name in piece.outputs]
    wrapped = replace(piece, nodes=nodes, outputs=[f"{name} as stored" for name in piece.outputs])
    proto = cutter.model(wrapped, specs, model.weights)
    return Model(model.path, *split_model(proto, {}), model.path), given
