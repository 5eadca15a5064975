"""The quantize verb."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir

from deploykit.compiler.graph.fused_activations import split_fused_activations
from deploykit.data.datasets import DatasetSource, Labels, open_dataset
from deploykit.data.scoring import Tally, scores_name
from deploykit.data.tensors import Array
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.analysis import has_quantized_values
from deploykit.frontend.inferred_shapes import output_specs
from deploykit.frontend.preparation import Graph, Model, prepare_model
from deploykit.frontend.state_pairs import likely_pairs, state_flags
from deploykit.profile.lookup import load_profile
from deploykit.quantization.calibration import calibrate
from deploykit.quantization.layers import Layers, Precision
from deploykit.quantization.qdq import in_qdq_form
from deploykit.quantization.simplification import at_opset, simplified
from deploykit.quantization.widening import Attempt, Precisions, widen
from deploykit.support import progress
from deploykit.support.files import PathLike, replacing
from deploykit.workflows.evaluation.costs import Costs, costs_of
from deploykit.workflows.evaluation.trials import Trials
from deploykit.workflows.shared.cases import suggesting_state
from deploykit.workflows.shared.host_model import rules_of

# The pass that splits fused layers writes that operator.
_CAST_LIKE_OPSET = 15


@dataclass(frozen=True)
class Figures:
    """Of the model before or after. A cost is None if it was not measured, and a note says why."""

    accuracy: float | None
    """Top-1 on the judged samples, from 0 to 1. None without labels."""
    file_bytes: int
    ram_bytes: int | None
    """The workspace of `export --aot`, for the profile or else for this machine."""
    instructions: int | None


@dataclass(frozen=True)
class WidenedLayer:
    name: str
    operator: str
    precision: Literal["int16", "float"]


@dataclass(frozen=True)
class QuantizeResult:
    passed: bool
    output: Path | None
    """None if the goal was missed, and nothing was written."""
    profile: str | None
    calibration_samples: int
    judged_samples: int
    before: Figures
    after: Figures
    drop: float | None
    """In points of accuracy."""
    max_drop: float | None
    snr_db: dict[str, float]
    """Of each output, beside the float model's."""
    min_snr: float | None
    int8_layers: int
    widened: tuple[WidenedLayer, ...]
    left_in_float: dict[str, int]
    """By operator, how many nodes have no integer form, or only feed one that has none."""
    notes: tuple[str, ...]


def quantize(
    model: PathLike,
    *,
    dataset: DatasetSource,
    output: PathLike,
    labels: PathLike | Array | None = None,
    max_drop: float | None = None,
    min_snr: float | None = None,
    scores: str | None = None,
    profile: PathLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, PathLike] | None = None,
    state: Mapping[str, str] | None = None,
) -> QuantizeResult:
    """Writes a float ONNX model in QDQ form. Half of the dataset calibrates, and the rest judges.

    With `max_drop` in points of accuracy, or `min_snr` in decibels, the layers that lose most are
    widened until that goal is met. If it cannot be, nothing is written and `passed` is false.
    """
    path, destination = Path(model), Path(output).absolute()
    _check_goal(labels is not None, max_drop, min_snr)
    _check_paths(path, destination)
    target = None if profile is None else load_profile(profile)
    stored = open_dataset(dataset, labels if isinstance(labels, str | Path) else None)
    source = prepare_model(path, shapes or {}, constants=constants)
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
    before = trials.tally(plain) if known else None
    layers = Layers(plain, calibrate(plain, trials.calibration_inputs()), rules.states)
    _check_has_layers(path, layers)

    def drop_of(precisions: Precisions) -> float:
        assert before
        return _drop(before, trials.tally(in_qdq_form(layers, precisions)))

    def noise_db_of(precisions: Precisions) -> float:
        return -min(trials.snr_db(in_qdq_form(layers, precisions)).values())

    passed = True
    precisions: Precisions = dict.fromkeys(layers.layers, Precision.INT8)
    if max_drop is not None:
        precisions, passed = _meeting(max_drop, drop_of, layers, trials)
    elif min_snr is not None:
        precisions, passed = _meeting(-min_snr, noise_db_of, layers, trials)
    quantized = in_qdq_form(layers, precisions)
    content = quantized.SerializeToString()
    with progress.step("Judging the quantized model"):
        snr_db, after = trials.snr_db(quantized), trials.tally(quantized) if known else None
    notes = samples.notes(known.arrays_used if known else ())
    if not rules.states and (likely := likely_pairs(rules.specs, outputs)):
        notes.append(f"The model seems to have state. To carry it, give {state_flags(likely)}")
    old = costs_of(plain, path.name, samples, target, notes)
    new = costs_of(quantized, destination.name, samples, target, notes)
    if passed:
        with replacing(destination) as draft:
            draft.write_bytes(content)
    return QuantizeResult(
        passed=passed,
        output=destination if passed else None,
        profile=target.name if target else None,
        calibration_samples=len(trials.halves.calibrated),
        judged_samples=len(trials.halves.judged),
        before=_figures(before, _stored_bytes(source), old),
        after=_figures(after, len(content), new),
        drop=_drop(before, after) if before and after else None,
        max_drop=max_drop,
        snr_db=snr_db,
        min_snr=min_snr,
        int8_layers=sum(found == Precision.INT8 for found in precisions.values()),
        widened=_widened(layers, precisions),
        left_in_float=dict(Counter(node.op_type for node in layers.left_in_float())),
        notes=tuple(dict.fromkeys(notes)),
    )


def _figures(tally: Tally | None, file_bytes: int, costs: Costs) -> Figures:
    accuracy = tally.accuracy if tally else None
    return Figures(accuracy, file_bytes, costs.ram_bytes, costs.instructions)


def _drop(before: Tally, after: Tally) -> float:
    return 100 * (before.right - after.right) / before.confusion.total()


def _meeting(
    goal: float, loss_of: Callable[[Precisions], float], layers: Layers, trials: Trials
) -> tuple[Precisions, bool]:
    """The narrowest precisions found that lose no more, or else the nearest. And which it is."""
    int8 = dict.fromkeys(layers.layers, Precision.INT8)
    with progress.step("Trying int8 throughout"):
        best = Attempt(int8, loss_of(int8))
    if best.drop > goal:
        best = widen(
            layers, best, goal, lambda each: trials.noise(in_qdq_form(layers, each)), loss_of
        )
    return best.precisions, best.drop <= goal


def _check_goal(has_labels: bool, max_drop: float | None, min_snr: float | None) -> None:
    if max_drop is not None and min_snr is not None:
        raise InputError("give --max-drop or --min-snr, and not both")
    if max_drop is not None and not has_labels:
        raise InputError("--max-drop needs --labels", "Without labels, set a goal with --min-snr.")
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InputError(f"--max-drop must be 0 or more points, not {max_drop:g}")
    if min_snr is not None and not math.isfinite(min_snr):
        raise InputError(f"--min-snr must be a number of decibels, not {min_snr:g}")


def _check_paths(path: Path, destination: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path}: quantize takes an ONNX file, and not a folder or a bundle")
    if destination.suffix.lower() != ".onnx" or destination.is_dir():
        raise InputError(f"{destination}: -o must name an .onnx file")
    if destination.exists() and path.exists() and destination.samefile(path):
        raise InputError(f"{destination}: writing there would replace the float model")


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
            "int16" if precision == Precision.INT16 else "float",
        )
        for position, precision in precisions.items()
        if precision != Precision.INT8
    )
