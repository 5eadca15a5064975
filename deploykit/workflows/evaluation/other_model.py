"""The model of `evaluate --against`, which this machine's reference runs on the same samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from deploykit.data.datasets import MissingInputs, Samples
from deploykit.data.steps import Steps
from deploykit.data.tensors import Array, Tensors, is_float
from deploykit.errors import InputError
from deploykit.frontend.analysis import has_quantized_values
from deploykit.frontend.overrides import read_constant
from deploykit.frontend.preparation import prepare_model
from deploykit.frontend.quantized_ends import Scales, scales_of
from deploykit.frontend.windows import with_windows
from deploykit.package.bundle.manifest import Manifest
from deploykit.quantization.heads import makers_of, score_makers
from deploykit.reference.streams import Stream
from deploykit.support.files import PathLike
from deploykit.workflows.evaluation.measures import measured
from deploykit.workflows.shared.host_model import rules_of
from deploykit.workflows.shared.streaming import answers_to


class OtherModel:
    """Its inputs and outputs pair with ours by name, or else by position."""

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        samples: Samples,
        our_scales: Scales,
        constants: Mapping[str, PathLike],
    ) -> None:
        """`constants` are the files that inputs of ours were frozen to."""
        model = prepare_model(path, {})
        _check_steps(path, manifest.steps, model.graph.steps)
        self._samples = samples
        self._our_scales, self._their_scales = our_scales, scales_of(model.graph.proto)
        declared = model.graph.proto.graph.input[: len(model.graph.inputs)]
        self._constants = {
            value.name: read_constant(Path(constants[value.name]), value)
            for value in declared
            if value.name in constants
        }
        free = [value.name for value in declared if value.name not in self._constants]
        self._inputs = _paired(manifest.input_names, free)
        ours = manifest.options.slide
        slides = {theirs: ours[name] for name, theirs in self._inputs.items() if name in ours}
        self._model = model = with_windows(model, slides)
        self.outputs = _paired(manifest.output_names, model.graph.output_names)
        """Its name for each of ours that it has."""
        if not self.outputs:
            raise InputError(
                f"--against: {path} has none of the outputs {', '.join(manifest.output_names)}",
                "Outputs pair by name or, if both models have as many, by position.",
            )
        state = {
            self._inputs[name]: self.outputs[output]
            for name, output in manifest.options.state.items()
            if name in self._inputs and output in self.outputs
        }
        self.rules = rules_of(model.graph, state)
        self._own_samples = self._samples_by_its_names()
        next(iter(self))

    @property
    def arrays_used(self) -> list[str]:
        return self._own_samples.arrays_used if self._own_samples else []

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        """Each sample as it takes it."""
        for number, sample in enumerate(self._own_samples or self._samples):
            arrays = sample if self._own_samples else self._converted(sample)
            origin = f"--against {self._model.path}, {self.name_of(number)}"
            yield self.rules.checked({**arrays, **self._constants}, origin)

    def name_of(self, number: int) -> str:
        return self._samples.name_of(number)

    def answers(self) -> Iterator[Tensors]:
        """For each sample, its outputs by our names."""
        stream: Stream = self
        try:
            for outputs in answers_to(stream, self._model.source, self._model.graph.output_names):
                yield {ours: outputs[theirs] for ours, theirs in self.outputs.items()}
        except InputError as error:
            raise InputError(f"{self._model.path}: {error.message}", error.hint) from error

    def has_scores(self, name: str) -> bool:
        """Whether that output of ours may hold probabilities."""
        graph = self._model.graph
        # The translation of an integer Softmax is plain arithmetic.
        is_integer = bool(graph.translated_from) and has_quantized_values(graph)
        return is_integer or bool(score_makers(makers_of(graph.proto), self.outputs[name]))

    def in_one_unit(self, name: str, ours: Array, theirs: Array) -> tuple[Array, Array]:
        """Both models' values of an output, dequantized where they are integers with a scale."""
        our_scale, their_scale = (
            self._our_scales.get(name),
            self._their_scales.get(self.outputs[name]),
        )
        if ours.dtype == theirs.dtype and not (our_scale and their_scale):
            return ours, theirs
        ours, theirs = _real(ours, our_scale), _real(theirs, their_scale)
        if is_float(ours.dtype.name) != is_float(theirs.dtype.name):
            raise InputError(
                f"--against: output '{name}' is {ours.dtype.name} here and {theirs.dtype.name} in "
                f"{self._model.path}, and no scale relates them",
                "A bundle without its host folder has no scales, so give the model itself.",
            )
        return ours, theirs

    def _samples_by_its_names(self) -> Samples | None:
        """If ours do not feed one of its inputs, as with other pixels, the dataset feeds all."""
        fed = {self._inputs.get(spec.name) for spec in self._samples.rules.streamed}
        specs = [spec for spec in self.rules.specs if spec.name not in self._constants]
        rules = replace(self.rules, specs=specs)
        has_our_frames = list(rules.frames.values()) == list(self._samples.rules.frames.values())
        if all(spec.name in fed for spec in rules.streamed) and has_our_frames:
            return None
        try:
            return Samples(self._samples.dataset, rules)
        except MissingInputs as error:
            raise InputError(f"--against: {error.message}", error.hint) from error

    def _converted(self, sample: Tensors) -> dict[str, Array]:
        dtypes = {spec.name: spec.dtype for spec in self.rules.specs}
        arrays = {}
        for ours in sample.keys() & self._inputs.keys():
            theirs, array = self._inputs[ours], sample[ours]
            our_scale, their_scale = self._our_scales.get(ours), self._their_scales.get(theirs)
            if our_scale != their_scale and (our_scale or is_float(array.dtype.name)):
                array = _quantized(_real(array, our_scale), their_scale, dtypes[theirs])
            arrays[theirs] = array
        return arrays


def _check_steps(path: Path, ours: Steps, theirs: Steps) -> None:
    if [each.kind for each in ours.decoded] != [each.kind for each in theirs.decoded]:
        kinds = [" and ".join(d.kind for d in s.decoded) or "tensors" for s in (theirs, ours)]
        raise InputError(
            f"--against: {path} gives {kinds[0]}, and this model {kinds[1]}",
            "Give a pipeline file for each of the two, or for neither.",
        )
    rates = [sorted({sound.rate for sound in s.sounds.values()}) for s in (theirs, ours)]
    if all(rates) and rates[0] != rates[1]:
        message = f"{path} takes sound at {rates[0][0]} Hz, and this model at {rates[1][0]} Hz"
        raise InputError(f"--against: {message}")
    views = [[(f.width, f.height, f.fit) for f in s.frames.values()] for s in (ours, theirs)]
    if measured(ours) and views[0] != views[1]:
        raise InputError(
            f"--against: the frames of {path} have another size or fit",
            "Boxes and masks are compared in the frame's pixels, so give both the same.",
        )


def _paired(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    pairs = {name: name for name in ours if name in theirs}
    if len(ours) == len(theirs):
        rest = ([name for name in names if name not in pairs] for names in (ours, theirs))
        pairs.update(zip(*rest, strict=True))
    return pairs


def _real(array: Array, scale: tuple[float, int] | None) -> Array:
    if not scale:
        return array
    return np.asarray((array.astype(np.float64) - scale[1]) * scale[0], np.float32)


def _quantized(array: Array, scale: tuple[float, int] | None, dtype: str) -> Array:
    if not scale:
        return array
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(np.rint(array / scale[0]) + scale[1], limits.min, limits.max), dtype)
