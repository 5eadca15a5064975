"""Puts a pipeline's steps around a model, as nodes of one graph."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx

from deploykit.data.quantization import Ends
from deploykit.data.slides import parse_slides
from deploykit.data.steps import CLASSES, EMBEDDED_PIPELINE, MASK, STEPS, Decoded, Sound, Steps
from deploykit.data.tensors import TensorSpec, is_float
from deploykit.errors import InputError, Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.classifiers import CLASS_NAMES
from deploykit.frontend.pipeline import audio, chains, images, splicing
from deploykit.frontend.pipeline.decoders.decoding import Decoding
from deploykit.frontend.pipeline.decoders.table import DECODERS
from deploykit.frontend.pipeline.heads import DECODE, Network
from deploykit.frontend.pipeline.running import LinkInRuntime, Part
from deploykit.frontend.pipeline.settings import PipelineFile, real_inputs
from deploykit.frontend.quantized_ends import find_ends
from deploykit.frontend.tflite.builder import Builder, Value
from deploykit.frontend.tflite.serialization import model_of
from deploykit.frontend.translated import Translated, metadata_of


def prepared(name: str) -> str:
    """What a model's input is called in a pipeline, whose own input takes its name."""
    return f"{name}/prepared"


@contextmanager
def blaming(file: PipelineFile, *keys: str) -> Iterator[None]:
    """Has an error name that part of the file."""
    try:
        yield
    except (InputError, Unsupported) as error:
        where = f"{file.where(*keys)}: {'.'.join(keys)}"
        raise InputError(f"{where}: {error.message}", error.hint) from error


@dataclass(frozen=True)
class Pipeline:
    file: PipelineFile
    network: onnx.ModelProto
    """The bare model, cut, and with fixed sizes for each input that has a step."""
    ends: Ends
    translated: Translated | None = None

    def around(self, network: onnx.ModelProto) -> onnx.ModelProto:
        """The steps around that model, which has the inputs and outputs of the pipeline's own."""
        ends = self.ends if network is self.network else find_ends(network, {})
        return _Composer(self, network, ends, sees_through=True).model

    def before(self, known: Sequence[TensorSpec] = ()) -> onnx.ModelProto:
        """From frames, samples and `known` values to the model's inputs, named as `prepared`."""
        return self._part(known, list(map(prepared, self.file.settings.prepared_inputs)))

    def links(self) -> list[LinkInRuntime]:
        """The models in its chains that have a runtime of their own, in order."""
        found: list[LinkInRuntime] = []
        for (name, position), runtime in self.file.runtimes.items():
            place = self._plain.chains[name].links[position]
            feeding = self._part([each.place.result for each in found], [place.given.name])
            found.append(LinkInRuntime(place, Part(feeding), runtime))
        return found

    def _part(self, known: Sequence[TensorSpec], outputs: Sequence[str]) -> onnx.ModelProto:
        model, names = self._plain.model, self.file.settings.prepared_inputs
        given = [value for value in model.graph.input if value.name in names]
        return splicing.part_of(model, [*given, *map(graphs.value_info, known)], outputs)

    def after(self) -> onnx.ModelProto:
        """From the model's outputs, in their order and as they are `renamed`, to the results."""
        given = [
            onnx.helper.make_tensor_value_info(
                self.renamed.get(value.name, value.name), self._plain.type_of(value), None
            )
            for value in self.network.graph.output
        ]
        model = self._plain.model
        return splicing.part_of(model, given, [value.name for value in model.graph.output])

    @property
    def renamed(self) -> Mapping[str, str]:
        """The model's values whose names the pipeline's inputs and outputs have taken."""
        return self._plain.renamed

    @property
    def logits(self) -> list[str]:
        """The model's outputs that a decoder puts through a sigmoid."""
        return self._plain.logits

    def embedded_in(self, network: onnx.ModelProto) -> onnx.ModelProto:
        """A copy that other runtimes take as it is, and that deploykit loads with these steps."""
        result = splicing.copy_of(network)
        embedded = {EMBEDDED_PIPELINE: self.file.embedded()}
        onnx.helper.set_model_props(result, {**metadata_of(network), **embedded})
        return result

    def text_for(self, model: Path, folder: Path) -> str:
        return self.file.text_for(model, folder)

    @cached_property
    def _plain(self) -> "_Composer":
        """Its steps read nothing of the model but the outputs."""
        return _Composer(self, self.network, self.ends, sees_through=False)


class _Composer:
    """Until the end, the model's values keep their names, and the steps' have others."""

    def __init__(
        self, pipeline: Pipeline, network: onnx.ModelProto, ends: Ends, sees_through: bool
    ) -> None:
        self._file, self._settings = pipeline.file, pipeline.file.settings
        self._ends, self._sees_through = ends, sees_through
        parts = [network, *self._file.models.values()]
        parts += [model for models in self._file.links.values() for model in models]
        least = [splicing.LEAST_OPSET, *map(audio.least_opset, self._settings.sounds.values())]
        self._opset = max(*least, *map(splicing.opset_of, parts))
        with blaming(self._file, "model"):
            self.model = splicing.lifted(network, self._opset)
        del self.model.graph.value_info[:]
        self._builder = Builder()
        self._own_names = splicing.names_in(self.model)
        for name in self._own_names:
            self._builder.unique_name(name)
        self._inputs = {v.name: graphs.spec_of(v) for v in real_inputs(pipeline.network)}
        self._declared = {value.name: value for value in pipeline.network.graph.output}
        for value in self.model.graph.output:
            value.CopyFrom(self._declared.get(value.name, value))
        self._results: dict[str, Value | str] = {}
        """By the name of each of the pipeline's outputs. Text is the name of a spliced value."""
        self._decoded: list[Decoded] = []
        self._class_names: dict[str, Sequence[str]] = {}
        self.chains: dict[str, chains.Chain] = {}
        self._sounds: dict[str, Sound] = {}
        self.renamed = {name: prepared(name) for name in self._settings.prepared_inputs}
        self.logits: list[str] = []
        frames = [
            self._add_image_step(name) if name in self._settings.images else self._add_chain(name)
            for name in self._settings.prepared_inputs
        ]
        values = {key: self._add_models_after(key) for key in self._settings.outputs}
        self._network = self._network_so_far()
        for key, names in values.items():
            with blaming(self._file, "outputs", key):
                self._add_decoder(key, names)
        self._finish(frames)

    def type_of(self, output: onnx.ValueInfoProto) -> int:
        declared: int = output.type.tensor_type.elem_type
        return declared or graphs.element_type(self._network.spec(output.name).dtype)

    def _network_so_far(self) -> Network:
        return Network(self.model, self._ends, self._builder, self._sees_through)

    def _add_image_step(self, name: str) -> TensorSpec:
        """Gives what the pipeline takes in that input's place."""
        settings = self._settings.images[name]
        self._builder.origin = f"{name}:image", "ReadFrame"
        frame = self._builder.unknown("uint8", settings.frame.shape)
        frame.name = self._builder.unique_name(f"{name}/frame")
        with blaming(self._file, "inputs", name):
            quantization = self._ends.get(name, ())
            made = images.read_frame(
                self._builder, frame, self._inputs[name], settings, quantization
            )
        made.name = name
        return TensorSpec(frame.name, frame.dtype, settings.frame.shape)

    def _add_chain(self, name: str) -> TensorSpec:
        """Likewise, for one that listens or only slides."""
        whole, settings = self._inputs[name], self._settings.sounds.get(name)
        given = self._builder.unique_name(f"{name}/given")
        with blaming(self._file, "inputs" if settings else "slide", name):
            slide = parse_slides(self._settings.slide).get(name)
            if settings:
                taker = audio.Taker(whole, settings, slide, self._ends)
                chain = audio.chain_for(given, settings, self._file.links[name], taker, self._opset)
                self._sounds[name] = Sound(settings.audio.rate, int(chain.given.shape[0]))
            else:
                assert slide
                rows = replace(chains.newest_rows(whole, slide), name=given)
                chain = chains.Chain(rows, self._opset)
                chain.add_window(whole, slide, chains.blank_of(name, self._ends))
        if not chain.is_exact:
            chains.forget_exactness(self.model)
        splicing.rename(chain.model, {chain.result.name: name})
        self.chains[name] = chain
        return chain.given

    def _add_models_after(self, key: str) -> dict[str, str]:
        """Gives the values that are left to decode or to give: their names, by the user's."""
        names = self._file.values_of(key)
        if key not in self._file.models:
            return dict(zip(names, names, strict=True))
        with blaming(self._file, "outputs", key):
            other = splicing.lifted(self._file.models[key], self._opset)
            inputs = real_inputs(other)
            if len(inputs) != len(names):
                raise InputError(f"its ONNX file has {len(inputs)} inputs, for {len(names)} values")
            network = self._network_so_far()
            wires = {
                value.name: self._wired(network, name, graphs.spec_of(value))
                for value, name in zip(inputs, names, strict=True)
            }
        results = [value.name for value in other.graph.output]
        own = {n: self._builder.unique_name(f"{key}/{n}") for n in sorted(splicing.names_in(other))}
        for node in graphs.all_nodes(other):
            node.name = node.name and f"{key}/{node.name}"
        splicing.rename(other, own | wires)
        splicing.splice(self.model, other)
        self.model.graph.output.extend(other.graph.output)
        return {name: value.name for name, value in zip(results, other.graph.output, strict=True)}

    def _wired(self, network: Network, name: str, wanted: TensorSpec) -> str:
        """The value as another model takes it, which may be dequantized."""
        found = network.spec(name)
        sizes = zip(found.shape, wanted.shape, strict=False)
        has_rank = len(wanted.shape) in (0, len(found.shape))
        is_convertible = found.dtype == wanted.dtype or is_float(wanted.dtype)
        if not (has_rank and is_convertible) or any(
            isinstance(b, int) and a != b for a, b in sizes
        ):
            raise InputError(
                f"'{name}' is {found.dtype} {list(found.shape)}, and its ONNX file takes "
                f"{wanted.dtype} {list(wanted.shape)}"
            )
        if found.dtype == wanted.dtype:
            return name
        self._builder.origin = f"{name}:dequantize", "DequantizeLinear"
        with self._builder.nested() as body:
            body.outputs = [network.head(name).real().cast(wanted.dtype)]
            splicing.splice(self.model, model_of(self._builder, []))
        return body.outputs[0].name

    def _add_decoder(self, key: str, values: Mapping[str, str]) -> None:
        settings = self._settings.outputs[key]
        if not settings.decode:
            self._give(values)
            return
        decoder, names = DECODERS[settings.decode], list(values.values())
        if decoder.pick and (settings.through or not settings.values):
            offered = values or {name: name for name in self._declared}
            specs = {own: self._network.spec(name) for own, name in offered.items()}
            picked = decoder.pick([TensorSpec(n, s.dtype, s.shape) for n, s in specs.items()])
            names = [offered[name] for name in picked] or names
        if not names:
            raise InputError(
                f"the model's outputs do not show which {settings.decode} is to read",
                "Name them in order with 'values'.",
            )
        for name, default in decoder.defaults.items():
            if getattr(settings, name) is None:
                setattr(settings, name, default)
        self._builder.origin = f"{key}:{settings.decode}", DECODE
        readings = [
            images.reading_for(self._inputs[name], each)
            for name, each in self._settings.images.items()
        ]
        anchors = self._file.anchors.get(key)
        results = decoder.decode(Decoding(self._network, names, settings, anchors, readings))
        self._give(results.outputs)
        if settings.activation == "sigmoid" and names[-1] in self._declared:
            self.logits.append(names[-1])
        self._decoded.append(results.decoded)
        if settings.names is not None:
            count, is_mask = results.decoded.class_count, results.decoded.kind == "mask"
            if len(settings.names) != count:
                raise InputError(f"'names' has {len(settings.names)}, for {count} classes")
            self._class_names[MASK if is_mask else CLASSES] = settings.names

    def _give(self, results: Mapping[str, Value | str]) -> None:
        if taken := sorted(results.keys() & {*self._results, *self._inputs}):
            raise InputError(f"it gives '{taken[0]}', and that name is taken")
        self._results |= results

    def _finish(self, frames: Sequence[TensorSpec]) -> None:
        model, graph = self.model, self.model.graph
        results = self._results or {name: name for name in self._declared}
        made = [value for value in results.values() if isinstance(value, Value)]
        self._builder.body.outputs = made
        steps = model_of(self._builder, [])
        splicing.spell_for_opset(steps, self._opset)
        for each in (*(chain.model for chain in self.chains.values()), steps):
            splicing.splice(model, each)
        declared = {value.name: value for value in (*graph.output, *steps.graph.output)}
        current = {n: v.name if isinstance(v, Value) else v for n, v in results.items()}
        names = self._settings.prepared_inputs
        by_input = dict(zip(names, map(graphs.value_info, frames), strict=True))
        inputs = [by_input.get(value.name, value) for value in real_inputs(model)]
        ends = onnx.GraphProto(input=inputs, output=[declared[name] for name in current.values()])
        del graph.input[:], graph.output[:]
        graph.MergeFrom(ends)
        taken = (name for name, value in current.items() if name != value)
        self.renamed |= {name: f"{name}/raw" for name in taken if name in self._own_names}
        final = {value.name: name for name, value in by_input.items()}
        final |= {value: name for name, value in current.items()}
        splicing.rename(model, final | self.renamed)
        ordered = onnx.GraphProto(node=graphs.sorted_nodes(graph))
        del graph.node[:]
        graph.MergeFrom(ordered)
        self._describe()

    def _describe(self) -> None:
        frames = {name: settings.frame for name, settings in self._settings.images.items()}
        metadata = dict(metadata_of(self.model))
        metadata.pop(EMBEDDED_PIPELINE, None)
        metadata[STEPS] = json.dumps(asdict(Steps(frames, tuple(self._decoded), self._sounds)))
        if self._class_names:
            metadata[CLASS_NAMES] = json.dumps(self._class_names)
        onnx.helper.set_model_props(self.model, metadata)
