"""Classifiers from scikit-learn, whose outputs are maps and class names.

A device holds only tensors of numbers. So a ZipMap gives way to the scores that it labels, each
name becomes its position in a list, and the lists are kept beside the graph for the manifest.
"""

import json
from collections.abc import Iterable, Sequence

import onnx

from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.ml_attributes import ML
from deploykit.frontend.traits import movers

Classes = tuple[int | str, ...]

CLASS_NAMES = "deploykit.classes"
_CLASSIFIERS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_REGRESSORS = ("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor")
# What these give is made of what their first input holds or, for Concat, all of them.
_MOVES = movers("rearranges") | {
    *("ArrayFeatureExtractor", "Concat", "Gather", "GatherElements", "Slice"),
}


def make_outputs_tensors(model: onnx.ModelProto) -> bool:
    """Says whether the model was changed."""
    own = [entry for entry in model.metadata_props if entry.key == CLASS_NAMES]
    for entry in own:
        model.metadata_props.remove(entry)
    graph = model.graph
    takes_text = any(_is_text(value) for value in graph.input)
    if takes_text or not any(node.domain == ML for node in graph.node):
        return False
    columns = _score_columns(graph)
    had_maps = _remove_zip_maps(model)
    had_doubles = _widen_regressors(model)
    names = _Names(graph)
    classes = {
        output.name: columns[output.name] for output in graph.output if output.name in columns
    }
    for output in graph.output:
        if output.name in names.values:
            output.type.tensor_type.elem_type = onnx.TensorProto.INT64
            classes[output.name] = tuple(names.numbers)
    model.metadata_props.add(key=CLASS_NAMES, value=json.dumps(classes))
    if had_maps or had_doubles or names.numbers:
        del graph.value_info[:]
        if "" not in graphs.opsets(model):
            model.opset_import.add(domain="", version=13)
        return True
    return False


def classes_of(model: onnx.ModelProto) -> dict[str, Classes]:
    """By output: the class of each column of scores, or the name that each number stands for."""
    stored = next((entry.value for entry in model.metadata_props if entry.key == CLASS_NAMES), "{}")
    return {name: tuple(classes) for name, classes in json.loads(stored).items()}


def _is_text(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == onnx.TensorProto.STRING


def _score_columns(graph: onnx.GraphProto) -> dict[str, Classes]:
    """The values that have a column for each class."""
    columns: dict[str, Classes] = {}
    for node in graph.node:
        if node.domain == ML and node.op_type in (*_CLASSIFIERS, "ZipMap") and node.output:
            given = graphs.attributes(node)
            lists = (given.get(f"classlabels_{kind}") for kind in ("strings", "int64s", "ints"))
            labels = next(
                (tuple(found) for found in lists if isinstance(found, list) and found), ()
            )
            # Without probabilities, an SVM has a score for each pair of classes.
            is_by_pair = "vectors_per_class" in given and "prob_a" not in given and len(labels) > 2
            if not is_by_pair and all(isinstance(label, int | str) for label in labels):
                columns[node.output[-1]] = labels
        elif (
            node.op_type in ("Cast", "Identity", "Normalizer") and set(node.input) & columns.keys()
        ):
            columns.update(dict.fromkeys(node.output, columns.get(node.input[0], ())))
    return {name: labels for name, labels in columns.items() if labels}


def _remove_zip_maps(model: onnx.ModelProto) -> bool:
    maps = set[str]()
    for node in model.graph.node:
        if (node.domain, node.op_type) == (ML, "ZipMap"):
            node.domain, node.op_type = "", "Identity"
            del node.attribute[:]
            maps.update(node.output)
        elif node.op_type == "Identity" and maps.intersection(node.input):
            maps.update(node.output)
    for output in model.graph.output:
        if output.name in maps:
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    return bool(maps)


def _widen_regressors(model: onnx.ModelProto) -> bool:
    """Given float64, skl2onnx declares it of a result that ONNX makes float32, so it is cast."""
    double = onnx.TensorProto.DOUBLE
    declared = {o.name for o in model.graph.output if o.type.tensor_type.elem_type == double}
    casts = []
    for node in model.graph.node:
        if node.domain == ML and node.op_type in _REGRESSORS and declared & set(node.output[:1]):
            name, node.output[0] = node.output[0], f"{node.output[0]}:float32"
            casts.append(onnx.helper.make_node("Cast", node.output[:1], [name], to=double))
    model.graph.node.extend(casts)
    return bool(casts)


class _Names:
    """Puts a number in place of each string of a graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.numbers: dict[str, int] = {}
        self.values = set[str]()
        """Those that held strings."""
        # The classes come first, so that a label is also the number of its column.
        for node in graph.node:
            if node.domain == ML and node.op_type in _CLASSIFIERS:
                self._classifier(node)
        for tensor in graph.initializer:
            if self._tensor(tensor):
                self.values.add(tensor.name)
        for node in graph.node:
            if graphs.holds_tensor(node) and self._tensor(node.attribute[0].t):
                self.values.update(node.output)
            elif node.domain == ML and node.op_type == "LabelEncoder":
                self._encoder(node)
            elif self.values.intersection(node.input):
                self._reader(node)

    def _numbered(self, names: Iterable[str]) -> list[int]:
        return [self.numbers.setdefault(name, len(self.numbers)) for name in names]

    def _tensor(self, tensor: onnx.TensorProto) -> bool:
        if tensor.data_type != onnx.TensorProto.STRING:
            return False
        numbered = self._numbered(text.decode(errors="replace") for text in tensor.string_data)
        tensor.ClearField("string_data")
        tensor.data_type = onnx.TensorProto.INT64
        tensor.int64_data.extend(numbered)
        return True

    def _classifier(self, node: onnx.NodeProto) -> None:
        given = graphs.attributes(node)
        if names := _strings(given.get("classlabels_strings")):
            replaced = ("classlabels_strings", _CLASSIFIERS[node.op_type])
            kept = [item for item in node.attribute if item.name not in replaced]
            labels = onnx.helper.make_attribute(replaced[1], self._numbered(names))
            _set_attributes(node, [*kept, labels])
            self.values.update(node.output[:1])

    def _encoder(self, node: onnx.NodeProto) -> None:
        """One that takes or gives strings becomes a lookup of their numbers."""
        given = graphs.attributes(node)
        for item in node.attribute:
            if self._tensor(item.t) and item.name == "values_tensor":
                self.values.update(node.output)
        kept = [item for item in node.attribute if "_string" not in item.name]
        if keys := _strings(given.get("keys_strings")):
            kept.append(onnx.helper.make_attribute("keys_int64s", self._numbered(keys)))
        if values := _strings(given.get("values_strings")):
            kept.append(onnx.helper.make_attribute("values_int64s", self._numbered(values)))
            self.values.update(node.output)
        if self.values.intersection(node.output) and "default_tensor" not in given:
            (default,) = self._numbered([str(given.get("default_string", "_Unused"))])
            kept = [item for item in kept if item.name != "default_int64"]
            kept.append(onnx.helper.make_attribute("default_int64", default))
        _set_attributes(node, kept)

    def _reader(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Cast" and graphs.attributes(node).get("to") == onnx.TensorProto.STRING:
            node.op_type = "Identity"
            del node.attribute[:]
        if node.op_type in _MOVES:
            self.values.update(node.output)
        elif node.op_type not in ("Equal", "Shape"):
            raise InputError(
                f"{graphs.describe(node)} computes with class names, and a device has no strings",
                "Train the model on class numbers.",
            )


def _strings(value: object) -> Sequence[str]:
    return [str(item) for item in value] if isinstance(value, list) else ()


def _set_attributes(node: onnx.NodeProto, attributes: Sequence[onnx.AttributeProto]) -> None:
    copies = onnx.NodeProto(attribute=attributes)
    del node.attribute[:]
    node.attribute.extend(copies.attribute)
