"""The quantize verb."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from deploykit.data.datasets import DatasetSource, open_dataset
from deploykit.data.labels import LabelsSource, class_folders
from deploykit.data.scoring import Tally, scores_name
from deploykit.data.user_metric import MetricSource, UserMetric
from deploykit.errors import InputError
from deploykit.frontend.classifiers import classes_of
from deploykit.frontend.inferred_shapes import output_specs
from deploykit.frontend.preparation import prepare_model
from deploykit.frontend.state_pairs import likely_state_notes
from deploykit.profile.lookup import load_profile
from deploykit.quantization.halves import LARGEST, HalfLayers
from deploykit.quantization.layers import Layers, Precision, Precisions
from deploykit.quantization.low_bit import LEAST_DEPTH, LowBitLayers
from deploykit.support.files import PathLike
from deploykit.workflows.evaluation.calibrating import Calibration
from deploykit.workflows.evaluation.costs import costs_of, dearer_than_float
from deploykit.workflows.evaluation.float_model import FloatModel, check_destination
from deploykit.workflows.evaluation.goals import Goal, Wishes, check_goal
from deploykit.workflows.evaluation.limits import check_min_metric
from deploykit.workflows.evaluation.meeting import Candidate, meet
from deploykit.workflows.evaluation.piping import Decoder, PreparedSamples
from deploykit.workflows.evaluation.scorecard import (
    ClassesSource,
    Scoring,
    class_names,
    implied_labels,
)
from deploykit.workflows.evaluation.trials import Trials
from deploykit.workflows.results.quantize import Figures, QuantizeResult, WidenedLayer, Widening
from deploykit.workflows.shared.cases import suggesting_state
from deploykit.workflows.shared.host_model import rules_of

__all__ = ["QuantizeResult", "quantize"]

_PRECISION_NAMES: dict[Precision, Widening] = {
    Precision.INT8: "int8",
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
    metric: MetricSource | None = None,
    min_metric: float | None = None,
    scores: str | None = None,
    classes: ClassesSource | None = None,
    signature: str | None = None,
    float16: bool = False,
    bits: int = 8,
    profile: PathLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, PathLike] | None = None,
    state: Mapping[str, str] | None = None,
) -> QuantizeResult:
    """Writes a float model as ONNX in QDQ form. Half of the dataset calibrates, and half judges.

    Layers are widened, at the least cost for `profile`, until a goal is met: `max_drop` in points
    of accuracy or mAP, `min_snr` in decibels, `min_metric`, or else the default one. If it cannot
    be, nothing is written and `passed` is false. A pipeline's steps are kept in the file.
    With `float16` its layers compute in that, and are widened to float32. With `bits` of 4 its
    matrices and embeddings are in blocks of 4 bits, and are widened to 8 or to float.
    """
    path, destination = Path(model), Path(output).absolute()
    wishes = Wishes(max_drop, min_snr, min_metric)
    narrowest = _narrowest(bits, float16)
    check_min_metric(min_metric, metric is not None)
    check_destination(path, destination)
    function = None if metric is None else UserMetric(metric)
    target = None if profile is None else load_profile(profile)
    stored = open_dataset(dataset, labels)
    check_goal(wishes, has_labels=labels is not None or bool(class_folders(stored)))
    source = FloatModel(
        prepare_model(path, shapes or {}, None, constants, signature, keeps_random_nodes=True)
    )
    whole, network = source.whole.graph, source.network.graph
    rules, outputs = rules_of(whole, state or {}), output_specs(whole)
    with suggesting_state(rules.specs, outputs):
        samples = stored.samples(rules)
    given = scores_name(whole.output_names, rules.states, scores)
    names = class_names(classes, classes_of(whole.proto), given)
    if labels is None and max_drop is not None:
        labels = stored.folder
    elif labels is None and function is None:
        labels = implied_labels(
            samples, outputs[whole.output_names.index(given)], whole.steps, names
        )
    scoring = Scoring(samples, whole.steps, labels, names, function, max_drop is not None)

    plain, bare_samples, decoder = source.plain(), samples, None
    if source.pipeline:
        bare_rules = rules_of(network, state or {})
        bare_samples = PreparedSamples(samples, source.pipeline, bare_rules).samples(bare_rules)
        decoder = Decoder(source.pipeline)
    is_own = scores in network.output_names
    scored = scores_name(
        network.output_names, bare_samples.rules.states, scores if is_own else None
    )
    trials = Trials(plain, bare_samples, scoring, scored, decoder)
    source.check_translation(trials.float_values((), [0]))
    calibration = Calibration(plain, trials, narrowest)
    _check_has_layers(path, calibration.layers)
    before, card = trials.float_tally(), trials.float_card()
    undecoded = trials.compared
    if scoring.decoded:
        undecoded = [
            n for n in undecoded if n in whole.output_names and n not in scoring.decoded.outputs
        ]
    goal = Goal(plain, wishes, scoring, scored, before, card, undecoded)
    int8, best = meet(goal, calibration, trials, target or load_profile("host"))

    notes = [*samples.notes(scoring.arrays_used), *scoring.notes, *calibration.notes()]
    if scorer := best.judgement.card.scorer:
        notes += scorer.notes()
    if not rules.states:
        notes += likely_state_notes(rules.specs, outputs)
    if not set(trials.compared) <= set(network.output_names):
        notes.append("The model ends by selecting, so what it selects from was judged.")

    def figures(
        proto: onnx.ModelProto, tally: Tally | None, found: Mapping[str, float], size: int
    ) -> Figures:
        name = destination.with_suffix(".onnx").name
        costs = costs_of(source.finished(proto), name, samples, target, notes)
        accuracy = tally.accuracy if tally else None
        return Figures(
            accuracy, size, costs.ram_bytes, costs.instructions, costs.latency_ms, dict(found)
        )

    def figures_of(each: Candidate) -> Figures:
        size = source.finished(each.model).ByteSize()
        return figures(each.model, each.judgement.tally, each.judgement.card.figures, size)

    after = best.judgement.tally
    distances = {
        name: distance
        for name, distance in best.judgement.distances.items()
        if name in undecoded or min_snr is not None
    }
    widened = _widened(best.layers, best.precisions)
    labelled = {key: value for key, value in card.figures.items() if scoring.is_by_labels(key)}
    old = figures(plain, before, labelled, source.stored_bytes())
    unwidened, new = figures_of(int8) if widened else None, figures_of(best)
    notes += dearer_than_float(old, new)
    if not best.shortfall:
        source.write(best.model, destination)
    parts = {name: distance.worst_part for name, distance in distances.items()}
    errors = {name: distance.score_error for name, distance in distances.items()}
    unwidened_layers = Counter({narrowest: len(best.precisions) - len(widened)})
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
        min_metric=min_metric,
        metric_function=function.name if function else None,
        differences=scorer.differences if scorer else (),
        narrowest="float16" if float16 else f"int{bits}",
        int4_layers=unwidened_layers[Precision.INT4],
        int8_layers=unwidened_layers[Precision.INT8],
        float16_layers=unwidened_layers[Precision.FLOAT16],
        widened=widened,
        left_in_float=dict(Counter(node.op_type for node in best.layers.left_in_float())),
        notes=tuple(dict.fromkeys(notes)),
    )


def _narrowest(bits: int, float16: bool) -> Precision:
    if bits not in (4, 8):
        raise InputError(f"--bits must be 4 or 8, not {bits}")
    if float16 and bits == 4:
        raise InputError("give --bits 4 or --float16, and not both")
    return Precision.FLOAT16 if float16 else Precision(bits)


def _drop(before: Tally, after: Tally) -> float:
    return 100 * (before.right - after.right) / before.confusion.total()


def _check_has_layers(path: Path, layers: Layers) -> None:
    if layers.layers:
        return
    hint = "Convolutions, matrix products and the operators between them can be."
    if isinstance(layers, HalfLayers):
        hint = (
            f"Convolutions and matrix products can be, if their values are within {LARGEST:,.0f}."
        )
    if isinstance(layers, LowBitLayers):
        hint = (
            f"Embeddings, and products by a constant matrix of {LEAST_DEPTH} rows or more, can be. "
            "For convolutions, leave out --bits."
        )
    if any(node.op_type == "If" for node in layers.nodes):
        hint = "Layers inside an If stay in float. Fix its condition with --const or --shape."
    raise InputError(f"{path}: it has no float32 layer that can be quantized", hint)


def _widened(layers: Layers, precisions: Precisions) -> tuple[WidenedLayer, ...]:
    return tuple(
        WidenedLayer(
            layers.nodes[position].name,
            layers.nodes[position].op_type,
            _PRECISION_NAMES[precision],
        )
        for position, precision in precisions.items()
        if precision != layers.choices(position)[0]
    )
