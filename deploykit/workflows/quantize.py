"""The quantize verb."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir

from deploykit.compiler.graph.fused_activations import split_fused_activations
from deploykit.data.datasets import DatasetSource, open_dataset
from deploykit.data.labels import Labels, LabelsSource
from deploykit.data.scoring import Tally, scores_name
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.analysis import has_quantized_values
from deploykit.frontend.inferred_shapes import output_specs
from deploykit.frontend.preparation import Graph, Model, prepare_model
from deploykit.frontend.state_pairs import likely_pairs, state_flags
from deploykit.profile.lookup import load_profile
from deploykit.quantization.layers import Layers, Precision, Precisions
from deploykit.quantization.simplification import at_opset, simplified
from deploykit.support.files import PathLike, replacing
from deploykit.workflows.evaluation.calibrating import Calibration
from deploykit.workflows.evaluation.costs import costs_of, dearer_than_float
from deploykit.workflows.evaluation.goals import Goal, check_goal
from deploykit.workflows.evaluation.meeting import meet
from deploykit.workflows.evaluation.trials import Trials
from deploykit.workflows.results.quantize import Figures, QuantizeResult, WidenedLayer, Widening
from deploykit.workflows.shared.cases import suggesting_state
from deploykit.workflows.shared.host_model import rules_of

__all__ = ["QuantizeResult", "quantize"]

# The pass that splits fused layers writes that operator.
_CAST_LIKE_OPSET = 15
_PRECISION_NAMES: dict[Precision, Widening] = {
    Precision.INT16: "int16",
    Precision.INT16_WEIGHTS: "int16 with its weights",
    Precision.FLOAT: "float",
}


def quantize(
    model: PathLike,
    *,
    dataset: DatasetSource,
    output: PathLike,
    labels: LabelsSource | None = None,
    max_drop: float | None = None,
    min_snr: float | None = None,
    scores: str | None = None,
    profile: PathLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, PathLike] | None = None,
    state: Mapping[str, str] | None = None,
) -> QuantizeResult:
    """Writes a float ONNX model in QDQ form. Half of the dataset calibrates, and the rest judges.

    Layers are widened, at the least cost for `profile`, until a goal is met: `max_drop` in points
    of accuracy, `min_snr` in decibels, or else the default one. If it cannot be, nothing is written
    and `passed` is false.
    """
    path, destination = Path(model), Path(output).absolute()
    check_goal(labels is not None, max_drop, min_snr)
    _check_paths(path, destination)
    target = None if profile is None else load_profile(profile)
    stored = open_dataset(dataset, labels)
    source = prepare_model(path, shapes or {}, constants=constants, keeps_random_nodes=True)
    _check_is_float(source)
    rules, outputs = rules_of(source.graph, state or {}), output_specs(source.graph)
    with suggesting_state(rules.specs, outputs):
        samples = stored.samples(rules)
    known = None if labels is None else Labels(labels, samples)
    try:
        plain = simplified(_unfused(source))
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from error
    scored = scores_name(source.graph.output_names, rules.states, scores)
    trials = Trials(plain, samples, known, scored)
    calibration = Calibration(plain, trials)
    _check_has_layers(path, calibration.layers)
    before = trials.float_tally()
    goal = Goal.of(plain, max_drop, min_snr, scored, before, has_state=bool(rules.states))
    int8, best = meet(goal, calibration, trials, target or load_profile("host"))

    notes = [*samples.notes(known.arrays_used if known else ()), *calibration.notes()]
    if not rules.states and (likely := likely_pairs(rules.specs, outputs)):
        notes.append(f"The model seems to have state. To carry it, give {state_flags(likely)}")
    if not set(trials.compared) <= set(source.graph.output_names):
        notes.append("The model ends by selecting, so what it selects from was judged.")

    def figures(proto: onnx.ModelProto, tally: Tally | None) -> Figures:
        costs = costs_of(proto, destination.name, samples, target, notes)
        accuracy = tally.accuracy if tally else None
        return Figures(
            accuracy, proto.ByteSize(), costs.ram_bytes, costs.instructions, costs.latency_ms
        )

    distances, after = best.judgement.distances, best.judgement.tally
    widened = _widened(best.layers, best.precisions)
    old = replace(figures(plain, before), file_bytes=_stored_bytes(source))
    unwidened = figures(int8.model, int8.judgement.tally) if widened else None
    new = figures(best.model, after)
    notes += dearer_than_float(old, new)
    if not best.shortfall:
        with replacing(destination) as draft:
            draft.write_bytes(best.model.SerializeToString())
    parts = {name: distance.worst_part for name, distance in distances.items()}
    errors = {name: distance.score_error for name, distance in distances.items()}
    return QuantizeResult(
        passed=not best.shortfall,
        output=None if best.shortfall else destination,
        shortfall=best.shortfall,
        profile=target.name if target else None,
        calibration_samples=len(trials.calibrated),
        judged_samples=len(trials.judged),
        stray_samples=tuple(map(samples.name_of, calibration.strays)),
        before=old,
        unwidened=unwidened,
        after=new,
        drop=_drop(before, after) if before and after else None,
        max_drop=max_drop,
        snr_db={name: part.snr_db for name, part in parts.items()},
        worst_parts={name: part.name for name, part in parts.items() if part.name},
        score_errors={name: error for name, error in errors.items() if error is not None},
        min_snr=min_snr,
        int8_layers=len(best.precisions) - len(widened),
        widened=widened,
        left_in_float=dict(Counter(node.op_type for node in best.layers.left_in_float())),
        notes=tuple(dict.fromkeys(notes)),
    )


def _drop(before: Tally, after: Tally) -> float:
    return 100 * (before.right - after.right) / before.confusion.total()


def _check_paths(path: Path, destination: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path}: quantize takes an ONNX file, and not a folder or a bundle")
    if destination.suffix.lower() != ".onnx" or destination.is_dir():
        raise InputError(f"{destination}: -o must name an .onnx file")


def _check_is_float(model: Model) -> None:
    if kind := model.graph.translated_from:
        raise InputError(
            f"{model.path}: quantize takes an ONNX model, and this is {kind}",
            f"Quantize it with {kind}'s own converter.",
        )
    if has_quantized_values(model.graph):
        raise InputError(f"{model.path}: it is quantized already", "Give the float model.")


def _unfused(model: Model) -> Model:
    """One that ONNX Runtime saved has layers under names of its own."""
    if not any(node.op_type.startswith("Fused") for node in graphs.all_nodes(model.graph.proto)):
        return model
    edited = onnx_ir.serde.deserialize_model(at_opset(model.graph.proto, _CAST_LIKE_OPSET))
    split_fused_activations(edited)
    return replace(model, graph=Graph(onnx_ir.serde.serialize_model(edited)))


def _check_has_layers(path: Path, layers: Layers) -> None:
    if layers.layers:
        return
    hint = "Convolutions, matrix products and the operators between them can be."
    if any(node.op_type == "If" for node in layers.nodes):
        hint = "Layers inside an If stay in float. Fix its condition with --const or --shape."
    raise InputError(f"{path}: it has no float32 layer that can be quantized", hint)


def _stored_bytes(model: Model) -> int:
    """With any external data."""
    proto = onnx.load_model_from_string(model.path.read_bytes())
    stored = (tensor for graph in graphs.all_graphs(proto.graph) for tensor in graph.initializer)
    outside = [t.name for t in stored if t.data_location == onnx.TensorProto.EXTERNAL]
    weights = sum(model.weights[name].nbytes for name in outside if name in model.weights)
    return model.path.stat().st_size + weights


def _widened(layers: Layers, precisions: Precisions) -> tuple[WidenedLayer, ...]:
    return tuple(
        WidenedLayer(
            layers.nodes[position].name,
            layers.nodes[position].op_type,
            _PRECISION_NAMES[precision],
        )
        for position, precision in precisions.items()
        if precision != Precision.INT8
    )
