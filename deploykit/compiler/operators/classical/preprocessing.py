"""Scalers, imputers, encoders, and the operators that pick and join features."""

from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context, Converter, NeedsFixedShape, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, from_dims
from deploykit.compiler.operators.classical.features import feature_rows
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.loops import load, sequence, store
from deploykit.data.tensors import Array, is_float
from deploykit.errors import Unsupported
from deploykit.frontend.ml_attributes import label_mapping, numbers

_NOT_FOUND = -1


def _by_feature(data: Tensor, name: str, values: Array) -> Tensor:
    """One value for all the features, or one for each."""
    axis = min(1, len(data.shape) - 1)
    if len(values) == 1:
        return data.like(Constant(values.reshape(())))
    if axis < 0 or (dims.is_static(data.shape[axis]) and data.shape[axis] != len(values)):
        raise Unsupported(f"its '{name}' has {len(values)} entries, for {list(data.shape)}")
    if len(data.shape) > 2:
        raise Unsupported(f"it takes rows of features, and its input has {len(data.shape)} axes")
    return data.like(Constant(values))


def _scaler(context: Context, node: Node) -> Value:
    data = Tensor(context, node[0])
    data = data if data.dtype == "float64" else data.astype("float32")
    offset, scale = (
        _by_feature(data, name, numbers(node.attributes, name, dtype=data.dtype))
        for name in ("offset", "scale")
    )
    return ((data - offset) * scale).astype("float32").value


def _normalizer(context: Context, node: Node) -> Value:
    """A row whose norm is 0 stays as it is. MAX is of the values, and not of their sizes."""
    rows, norm = feature_rows(context, node, "float32"), node.choice("norm", "MAX", "L1", "L2")
    divisor = rows.reduce("Max" if norm == "MAX" else norm, [1])
    return (rows / divisor.replaced(divisor.equals(0), 1)).reshape(*node[0].shape).value


def _imputer(context: Context, node: Node) -> Value:
    data = Tensor(context, node[0])
    kind = "float" if is_float(data.dtype) else "int64"
    name = f"imputed_value_{kind}s"
    imputed = _by_feature(data, name, numbers(node.attributes, name, dtype=data.dtype))
    missing = node.attributes.get(f"replaced_value_{kind}", 0)
    is_missing = data.apply("IsNaN") if np.isnan(missing) else data.equals(missing)
    return data.replaced(is_missing, imputed).value


def _binarizer(context: Context, node: Node) -> Value:
    """ONNX Runtime stops at NaN. Here it is passed on."""
    data = Tensor(context, node[0])
    real = data if is_float(data.dtype) else data.astype("float64")
    ones = (real > node.real("threshold", 0)).astype(data.dtype)
    return (ones.replaced(data.apply("IsNaN"), data) if is_float(data.dtype) else ones).value


def _array_feature_extractor(context: Context, node: Node) -> Value:
    data, indices = Tensor(context, node[0]), Tensor(context, node[1])
    if not data.shape:
        raise Unsupported("it takes no scalar")
    data = data.reshape(1, *data.shape) if len(data.shape) == 1 else data
    return data.take(indices.reshape(dims.product(indices.shape)), -1).value


def _feature_vectorizer(context: Context, node: Node) -> Value:
    """Each input is cut, or filled with zeros, to its stated width."""
    widths = numbers(node.attributes, "inputdimensions", dtype="int64").tolist()
    if len(widths) != len(node.inputs) or min(widths, default=0) < 1:
        raise Unsupported("its 'inputdimensions' must give a positive width for each input")
    parts = []
    for value, width in zip(node.operands, widths, strict=True):
        data = Tensor(context, value).astype("float32")
        shape = data.shape if len(data.shape) > 1 else (1, *data.shape)
        if not dims.is_static(given := dims.product(shape[1:])):
            raise NeedsFixedShape("the number of its features is symbolic")
        rows = data.reshape(shape[0], given)
        if given != width:
            rows = rows.apply("Pad", from_dims([0, 0, 0, width - given]))
        parts.append(rows.value)
    return context.apply("Concat", *parts, axis=1)


def _one_hot_encoder(context: Context, node: Node) -> Value:
    categories = numbers(node.attributes, "cats_int64s", dtype="int64")
    if not len(categories):
        raise Unsupported("it has no categories that are numbers")
    data = Tensor(context, node[0]).astype("int64")
    fault = (
        None if node.attributes.get("zeros", 1) else "OneHotEncoder is given an unknown category"
    )
    positions = _positions(data, categories, fault).reshape(*data.shape, 1)
    is_hot = positions.equals(Constant(np.arange(len(categories), dtype=np.int32)))
    return is_hot.astype("float32").value


def _label_encoder(context: Context, node: Node) -> Value:
    keys, values = label_mapping(node.attributes)
    data = Tensor(context, node[0])
    if keys.dtype.name != data.dtype:
        raise Unsupported(f"its keys are {keys.dtype}, and its input is {data.dtype}")
    name, usual = ("default_float", -0.0) if values.dtype.kind == "f" else ("default_int64", -1)
    default = numbers(node.attributes, "default_tensor", name).tolist() or [usual]
    # A position of -1 counts from the end.
    table = np.append(values, np.array(default[:1], values.dtype))
    return data.like(Constant(table)).take(_positions(data, keys)).value


def _positions(data: Tensor, keys: Array, fault: str | None = None) -> Tensor:
    """Where in `keys` each element is, by binary search. NaN finds NaN.

    One that is not there gets -1 or, given `fault`, stops the run with that message.
    """
    ordered, places = np.unique(keys, return_index=True)
    count = len(ordered)

    def body(source: Any, table: Any, origins: Any, result: Any) -> loops.Stmt:
        low, high = loops.Variable(), loops.Variable()

        def key(buffer: Any, i: Any) -> Any:
            return scalars.sort_key(load(buffer, i), nan_is_largest=True)

        def find(i: Any) -> loops.Stmt:
            middle = tirx.shift_right(low.value + high.value, dims.as_expr(1))
            halve = loops.when(
                key(table, middle) < key(source, i), low.set(middle + 1), high.set(middle)
            )
            is_found = tirx.EQ(key(table, low.value), key(source, i))
            position = tirx.Select(is_found, load(origins, low.value), tirx.const(_NOT_FOUND))
            search = [
                low.set(0),
                high.set(count - 1),
                loops.as_long_as(low.value < high.value, halve),
            ]
            if fault:
                search.append(loops.require(is_found, "ValueError", fault))
            return sequence([*search, store(result, [i], position)])

        return sequence([low.declaration, high.declaration, loops.loop(source.shape[0], find)])

    flat = data.reshape(dims.product(data.shape))
    operands = [flat.value, Constant(ordered), Constant(places.astype(np.int32))]
    (found,) = data.context.emit.routine("find_keys", body, operands, [(flat.shape, "int32")])
    return data.like(found).reshape(*data.shape)


FLOAT32_CONVERTERS: dict[str, Converter] = {
    "ArrayFeatureExtractor": _array_feature_extractor,
    "Binarizer": _binarizer,
    "FeatureVectorizer": _feature_vectorizer,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot_encoder,
    "Scaler": _scaler,
}
