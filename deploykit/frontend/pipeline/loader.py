"""Loads a pipeline: fits its settings to the model that it names, and composes the two."""

import json
from dataclasses import replace

import onnx

from deploykit.data.aliases import by_own_name
from deploykit.data.steps import EMBEDDED_PIPELINE
from deploykit.errors import InputError, suggest
from deploykit.frontend import graphs
from deploykit.frontend.overrides import check_has_values
from deploykit.frontend.pipeline import audio, images
from deploykit.frontend.pipeline.composition import Pipeline, blaming
from deploykit.frontend.pipeline.running import Part, RuntimeWithSteps
from deploykit.frontend.pipeline.schema import AudioInput
from deploykit.frontend.pipeline.settings import PipelineFile, real_inputs
from deploykit.frontend.quantized_ends import find_ends
from deploykit.frontend.signature import Shapes, input_specs
from deploykit.frontend.translated import ALIASES, Translated, metadata_of


def load_pipeline(
    file: PipelineFile, bare: onnx.ModelProto | Translated, shapes: Shapes
) -> tuple[onnx.ModelProto, onnx.ModelProto | Translated, Pipeline]:
    """The whole graph, what the reference is to run, and the parts. `shapes` are the model's."""
    translated = bare if isinstance(bare, Translated) else None
    network = bare.model if isinstance(bare, Translated) else bare
    kept = {k: text for k, text in metadata_of(network).items() if k != EMBEDDED_PIPELINE}
    onnx.helper.set_model_props(network, kept)
    _fix_inputs(file, network, {} if translated else shapes)
    _check_outputs(file, network)
    ends = translated.runtime.quantized_ends if translated else find_ends(network, {})
    pipeline = Pipeline(file, network, ends, translated)
    model = pipeline.around(network)
    if not translated:
        return model, model, pipeline
    links = pipeline.links()
    parts = Part(pipeline.before([link.place.result for link in links])), Part(pipeline.after())
    runtime = RuntimeWithSteps(translated.runtime, *parts, pipeline.renamed, links)
    return model, Translated(model, runtime), pipeline


def _fix_inputs(file: PipelineFile, network: onnx.ModelProto, shapes: Shapes) -> None:
    values, settings = real_inputs(network), file.settings
    aliases = json.loads(metadata_of(network).get(ALIASES, "{}"))
    settings.inputs = by_own_name(settings.inputs, aliases, file.where("inputs"))
    settings.slide = by_own_name(settings.slide, aliases, file.where("slide"))
    specs = {spec.name: spec for spec in input_specs(values, shapes)}
    sizes: dict[int | str, int | str] = {}
    for name in settings.prepared_inputs:
        each = settings.inputs.get(name)
        with blaming(file, "inputs" if each else "slide", name):
            if name not in specs:
                raise InputError(f"the model has no input '{name}'", suggest(name, specs))
            if each is None:
                first, *others = specs[name].shape or ("",)
                batch = 1 if isinstance(first, str) and others else first
                fixed = replace(specs[name], shape=(batch, *others))
            elif isinstance(each, AudioInput):
                fixed = audio.sized(specs[name], each, each)
            elif name in settings.slide:
                raise InputError("an image cannot slide")
            else:
                fixed = images.sized(specs[name], each)
        sizes |= dict(zip(specs[name].shape, fixed.shape, strict=False))
        specs[name] = fixed
    for value in values:
        spec = specs[value.name]
        shape = [sizes.get(size, size) for size in spec.shape]
        value.CopyFrom(
            onnx.helper.make_tensor_value_info(spec.name, graphs.element_type(spec.dtype), shape)
        )


def _check_outputs(file: PipelineFile, network: onnx.ModelProto) -> None:
    """A model is cut only if every output names what it reads."""
    names = [value.name for value in network.graph.output]
    for key in file.settings.outputs:
        try:
            check_has_values(file.values_of(key), names)
        except InputError as error:
            hint = "To cut the model, give 'values' to each decoder that reads several."
            raise InputError(f"{file.where('outputs', key)}: {error.message}", hint) from error
