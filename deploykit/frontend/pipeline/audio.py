"""The steps before a model that listens: from int16 samples, by features and other models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from deploykit.data.quantization import Ends, Quantization
from deploykit.data.slides import Slide, parse_slides
from deploykit.data.tensors import Array, TensorSpec, format_shape, is_float
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.pipeline import features
from deploykit.frontend.pipeline.chains import Chain, Stage, blank_of, newest_rows
from deploykit.frontend.pipeline.features import Recipe
from deploykit.frontend.pipeline.running import Part
from deploykit.frontend.pipeline.schema import AudioInput, Intake
from deploykit.frontend.pipeline.settings import real_inputs
from deploykit.frontend.quantized_ends import quantized_ends
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.signal import micro
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.fixed_point import lookup

_FULL_SCALE = 2**15
_INTEGER_OPSET = 13
_MUTED = 31


@dataclass(frozen=True)
class Taker:
    """A model's input."""

    whole: TensorSpec
    settings: Intake
    slide: Slide | None
    ends: Ends

    @property
    def rows(self) -> TensorSpec:
        return newest_rows(self.whole, self.slide)

    @property
    def quantization(self) -> Quantization | None:
        return _quantization(self.whole.name, self.ends)


def least_opset(settings: AudioInput) -> int:
    has_dft = settings.features and settings.features.convention != "micro"
    return features.DFT_OPSET if has_dft else _INTEGER_OPSET


def sized(spec: TensorSpec, intake: Intake, settings: AudioInput) -> TensorSpec:
    """The input with no free size. A batch is 1, and a length is what a step gives."""
    shape = list(intake.shape or spec.shape)
    pairs = zip(spec.shape, shape, strict=False)
    if len(spec.shape) not in (0, len(shape)) or any(type(a) is int and a != b for a, b in pairs):
        raise InputError(
            f"'shape' differs from the {format_shape(spec.shape)} that the model takes"
        )
    if len(shape) > 1 and isinstance(shape[0], str):
        shape[0] = 1
    free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    is_first = intake is [*settings.through, settings][0]
    if len(free) == 1 and is_first and (step := settings.audio.step):
        hop = (
            features.recipe_for(settings.features, settings.audio.rate).hop
            if settings.features
            else 1
        )
        shape[free.pop()] = max(step // hop, 1)
    if free:
        raise InputError(f"input {spec} has a free size", "Give its sizes with 'shape'.")
    return replace(spec, shape=tuple(shape))


def chain_for(
    name: str, settings: AudioInput, models: Sequence[onnx.ModelProto], last: Taker, opset: int
) -> Chain:
    """From the samples of that name to what the pipeline's own model takes."""
    takers = []
    for link, model in zip(settings.through, models, strict=True):
        spec = sized(graphs.spec_of(real_inputs(model)[0]), link, settings)
        slide = parse_slides({spec.name: link.slide})[spec.name] if link.slide else None
        takers.append(Taker(spec, link, slide, quantized_ends(model)))
    takers.append(last)
    chain = _front_end(name, settings, takers[0], opset)
    for link, model, taker, following in zip(
        settings.through, models, takers, takers[1:], strict=False
    ):
        _add_window(chain, taker)
        result = _result_of(model, taker.whole, link.model)
        chain.links.append(chain.add(model, result, Path(link.model).stem))
        with chain.stage("scale", "Scale") as stage:
            given = _quantization(model.graph.output[0].name, taker.ends)
            stage.value = _passed_on(stage.value, given, following, link.model)
    _add_window(chain, last)
    return chain


def _add_window(chain: Chain, taker: Taker) -> None:
    fill = taker.settings.fill
    if taker.slide and fill is None:
        chain.add_silent_window(taker.whole, taker.slide)
    elif taker.slide and fill is not None:
        chain.add_window(taker.whole, taker.slide, blank_of(taker.whole.name, taker.ends, fill))
    elif fill is not None:
        raise InputError("'fill' is what a window starts with, and there is no 'slide'")


def _front_end(name: str, settings: AudioInput, taker: Taker, opset: int) -> Chain:
    audio, sizes = settings.audio, tuple(map(int, taker.rows.shape))
    recipe = features.recipe_for(settings.features, audio.rate) if settings.features else None
    is_time_last = _is_time_last(taker, recipe.width if recipe else 1)
    step = math.prod(sizes) // recipe.width * recipe.hop if recipe else math.prod(sizes)
    if audio.step not in (None, step):
        raise InputError(
            f"'step' is {audio.step:,}, and the model takes {format_shape(sizes)}, "
            f"which is {step:,} samples",
            "With 'slide', a step gives only the newest part of the model's input.",
        )
    chain = Chain(TensorSpec(name, "int16", (step,)), opset)
    with chain.stage("audio", "Audio") as stage:
        if recipe and recipe.convention == "micro":
            if audio.full_scale:
                raise InputError("'convention: micro' takes the samples as they are")
            made = _micro_features(stage, recipe, taker)
        elif not recipe and taker.whole.dtype == "int16" and not taker.quantization:
            made = _normalised(stage.value, taker)
        else:
            is_kaldi = recipe and recipe.convention == "kaldi"
            unit = (audio.full_scale or (_FULL_SCALE if is_kaldi else 1)) / _FULL_SCALE
            real = (_frames(stage, recipe) if recipe else stage.value).cast("float32")
            real = real if unit == 1 else real * unit
            made = _normalised(features.real_features(real, recipe) if recipe else real, taker)
        stage.value = (made.transpose(1, 0) if is_time_last else made).reshape(*sizes)
    return chain


def _is_time_last(taker: Taker, width: int) -> bool:
    """Whether the model has a frame's features on an axis before that of time."""
    shape, wanted = tuple(map(int, taker.whole.shape)), taker.settings.time_axis
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if width == 1 or len(axes) < 2:
        times = axes or [0] if len(axes) < 2 and math.prod(taker.rows.shape) % width == 0 else []
    else:
        times = [a for a in axes if len(axes) == 2 and math.prod(shape) == shape[a] * width]
    what = f"frames of {width} features" if width > 1 else "one channel of samples"
    if not times:
        hint = "Correct 'bands', 'coefficients' or 'slide'." if width > 1 else "Add 'features'."
        raise InputError(f"the model takes {format_shape(taker.rows.shape)}, not {what}", hint)
    for axis in (wanted, taker.slide and taker.slide.axis):
        if axis is not None and axis % len(shape) not in times:
            raise InputError(f"time does not run along axis {axis} of {format_shape(shape)}")
        times = times if axis is None else [axis % len(shape)]
    if len(times) > 1:
        message = f"the model's shape {format_shape(shape)} does not tell which axis is time"
        raise InputError(message, f"Add 'time_axis: {times[0]}' or 'time_axis: {times[1]}'.")
    return len(axes) == 2 and times[0] == axes[1]


def _frames(stage: Stage, recipe: Recipe) -> Value:
    """A row for each hop of the step. They are the library's frames, `delay` hops late."""
    hop, step = recipe.hop, stage.value.fixed(0)
    overlap = np.zeros(recipe.lead + recipe.delay * hop, np.int16)
    samples, pieces = stage.after_older("overlap", overlap, stage.value), []
    for start in range(0, recipe.window, hop):
        end = min(start + hop, recipe.window)
        first = max(end - hop, 0)
        hops = samples.cut(0, first, first + step).reshape(-1, hop)
        pieces.append(hops.cut(1, start - first, end - first))
    return stage.builder.concat(pieces, 1)


def _micro_features(stage: Stage, recipe: Recipe, taker: Taker) -> Value:
    frames, muting = _frames(stage, recipe), None
    count = frames.fixed(0)
    if recipe.delay:
        # TFLite Micro waits for a whole frame, so those before it must leave no estimate of noise.
        heard = stage.builder.constant(np.zeros((count, 1)), "int32")
        early = np.full((recipe.delay, 1), _MUTED, np.int32)
        muting = stage.after_older("muting", early, heard).cut(0, 0, count)
    noise = stage.variable("noise", np.zeros((1, recipe.bands), np.uint32))
    weights = features.mel_weights(recipe)
    levels, estimates = micro.features(frames, noise, muting, recipe.fft, weights)
    stage.assign(noise, estimates.cut(0, count - 1, count))
    quantization, intake, every = taker.quantization, taker.settings, np.arange(micro.LARGEST + 1)
    is_plain = not (intake.mean or intake.std)
    if is_plain and taker.whole.dtype == "int8" and _is_micros_own(quantization):
        return lookup(levels, micro.as_bytes(every), 0)
    if is_plain and not quantization and taker.whole.dtype in ("int16", "uint16", "int32"):
        return levels.cast(taker.whole.dtype)
    if quantization and len(intake.mean or ()) < 2 and len(intake.std or ()) < 2:
        real = (every * micro.UNIT - np.array(intake.mean or 0)) / np.array(intake.std or 1)
        return lookup(levels, quantization.quantized(real), 0)
    return _normalised(levels.cast("float32") * micro.UNIT, taker)


def _is_micros_own(quantization: Quantization | None) -> bool:
    """Whether int8 spans the features from 0 to 26, as the library's own conversion supposes."""
    if quantization is None:
        return True
    return quantization.zero_points == (-128,) and abs(quantization.scales[0] * 256 - 26) < 0.2


def _quantization(name: str, ends: Ends) -> Quantization | None:
    found = [each for each in ends.get(name, ()) if each.scales]
    if len(found) > 1 or any(len(each.scales) > 1 for each in found):
        raise InputError(f"'{name}' is quantized with more than one scale")
    return found[0] if found else None


def _normalised(x: Value, taker: Taker) -> Value:
    """Less the mean and over the deviation, in the model's type."""
    intake, dtype, quantization = taker.settings, taker.whole.dtype, taker.quantization
    if is_float(x.dtype) != (is_float(dtype) or bool(quantization)) or not (
        is_float(x.dtype) or (x.dtype == dtype and not intake.mean and not intake.std)
    ):
        raise InputError(f"the model takes {dtype}, and no scale says how to make it of {x.dtype}")

    def numbers(key: str, listed: Sequence[float]) -> Array:
        if len(listed) not in (1, x.fixed(-1)):
            raise InputError(f"'{key}' has {len(listed)} numbers, for {x.fixed(-1)} features")
        return np.array(listed)

    x = x - numbers("mean", intake.mean) if intake.mean else x
    x = x / numbers("std", intake.std) if intake.std else x
    if not quantization:
        return x.cast(dtype)
    zero_point = x.builder.constant(quantization.zero_points[0], dtype)
    return x.apply("QuantizeLinear", quantization.scales[0], zero_point)


def _passed_on(x: Value, given: Quantization | None, taker: Taker, origin: str) -> Value:
    made, sizes = list(map(x.fixed, range(x.rank))), list(map(int, taker.rows.shape))
    theirs, ours = ([size for size in shape if size != 1] for shape in (made, sizes))
    is_flat = min(len(theirs), len(ours)) < 2
    if theirs != ours and not (is_flat and math.prod(made) == math.prod(sizes)):
        raise InputError(
            f"{origin} gives {format_shape(made)} in each step, and the next model takes "
            f"{format_shape(sizes)}",
            "With 'slide', it takes that as the newest part of its input.",
        )
    x = x.reshape(*theirs or [1])
    is_plain = not (taker.settings.mean or taker.settings.std)
    is_same = x.dtype == taker.whole.dtype and given in (None, taker.quantization)
    if is_plain and is_same:
        return x.reshape(*sizes)
    if given:
        zero_point = x.builder.constant(given.zero_points[0], x.dtype)
        x = x.apply("DequantizeLinear", x.builder.constant(given.scales[0], "float32"), zero_point)
    return _normalised(x.cast("float32") if is_float(x.dtype) else x, taker).reshape(*sizes)


def _result_of(model: onnx.ModelProto, given: TensorSpec, origin: str) -> TensorSpec:
    zeros = np.zeros(tuple(map(int, given.shape)), given.dtype)
    try:
        ((name, array),) = Part(model).run({given.name: zeros}).items()
    except ReferenceFailure as failure:
        raise InputError(
            f"{origin} cannot take {format_shape(given.shape)}: {failure}"
        ) from failure
    return TensorSpec(name, array.dtype.name, array.shape)
