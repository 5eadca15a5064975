"""Integer layers of odd sizes on extreme bytes, and their exact results."""

import numpy as np
import onnx
from helpers import model_of

from deploykit.reference.onnx_runtimes import Reference


class Layers:
    """One model with an input and an output for each layer, beside one that defines its results."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.inputs, self.stored, self._body, self._definition = {}, {}, [], []

    @property
    def model(self):
        return self._model_of(self._body)

    def expected(self):
        model = self._model_of(self._definition)
        return Reference(model, [output.name for output in model.graph.output]).run(self.inputs)

    def size(self, low, high):
        return int(self.random.integers(low, high))

    def add_sums(self, op, shapes, dtype, attributes="", is_stored=True):
        """A product that stays int32."""
        n = self._operands(op, shapes, dtype, "int8", self.size(-128, 128))
        if not is_stored:
            self.inputs[f"w{n}"] = self.stored.pop(f"w{n}")
        text = f"y{n} = {op}Integer{attributes}(x{n}, w{n}, xz{n}, wz{n})"
        self._body.append(text)
        self._definition.append(text)

    def add_onnx(self, op, shapes, dtypes, attributes="", weight_zero=0, has_ties=False):
        """Its results are those of real numbers, with ties to even."""
        n = self._operands(op, shapes, *dtypes, weight_zero)
        ratios, bias, low = self._ratios(op, n), self._bias(op, n), np.iinfo(dtypes[0]).min
        scales = np.float32(2 ** np.rint(np.log2(ratios)) if has_ties else ratios)
        self.stored |= {
            f"s{n}": scales,
            "one": np.float32(1),
            f"yz{n}": np.array(low + 99, dtypes[0]),
        }
        along = (-1, *[1] * (len(shapes[1]) - 2)) if op == "Conv" else (-1,)
        self.stored |= {f"ratio{n}": scales.reshape(along).astype(np.float64)}
        self.stored |= {f"b{n}": bias, f"bias{n}": bias.reshape(along) * (op == "Conv")}
        self.stored |= {"low": np.float64(-99), "high": np.float64(156)}
        self.stored[f"zero{n}"] = np.float64(low + 99)
        operands = f"x{n}, one, xz{n}, w{n}, s{n}, wz{n}, one, yz{n}" + f", b{n}" * (op == "Conv")
        self._body.append(f"y{n} = QLinear{op}{attributes}({operands})")
        self._definition.append(f"""
            sum{n} = {op}Integer{attributes}(x{n}, w{n}, xz{n}, wz{n})
            all{n} = Add(sum{n}, bias{n})  wide{n} = Cast<to=11>(all{n})
            real{n} = Mul(wide{n}, ratio{n})  whole{n} = Round(real{n})
            kept{n} = Clip(whole{n}, low, high)  code{n} = Add(kept{n}, zero{n})
            y{n} = CastLike(code{n}, yz{n})
        """)

    def add_tflite(self, op, shapes, attributes="", rounding="twice", low=-128):
        """As a TFLite file is translated."""
        n = self._operands(op, shapes, "int8", "int8", 0)
        fractions, exponents = np.frexp(self._ratios(op, n))
        # Powers of two, at which every rounding meets ties.
        fractions[::3] = 0.5
        self.stored |= {f"m{n}": np.int32(fractions * 2**31), f"e{n}": np.int32(31 - exponents)}
        self.stored[f"b{n}"] = self._bias(op, n)
        text = f"sum{n} = {op}Integer{attributes}(x{n}, w{n}, xz{n}, wz{n})"
        if op == "Conv":
            text += f" last{n} = Transpose<perm=[0, 2, 3, 1]>(sum{n}) all{n} = Add(last{n}, b{n})"
        else:
            text += f" all{n} = Add(sum{n}, b{n})"
        how = f'rounding="{rounding}", zero_point=-5, low={low}, high=127, to=3'
        text += f" y{n} = deploykit.Requantize<{how}>(all{n}, m{n}, e{n})"
        self._body.append(text)
        self._definition.append(text)

    def _operands(self, op, shapes, dtype, weight_dtype, weight_zero):
        n, limits = len(self.inputs), np.iinfo(dtype)
        self.inputs[f"x{n}"] = self._extreme(dtype, shapes[0])
        weights = self._extreme(weight_dtype, shapes[1] if op == "Conv" else shapes[1][::-1])
        self.stored[f"w{n}"] = weights if op == "Conv" else weights.T.copy()
        self.stored[f"xz{n}"] = np.array(self.size(limits.min + 90, limits.max - 90), dtype)
        self.stored[f"wz{n}"] = np.array(weight_zero, weight_dtype)
        return n

    def _extreme(self, dtype, shape):
        """Random, but for one row each of the least and of the largest value."""
        limits = np.iinfo(dtype)
        values = self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        if len(values) > 2:
            values[0], values[-1] = limits.min, limits.max
        return values

    def _columns_and_depth(self, op, n):
        weights = self.stored[f"w{n}"]
        columns = weights.shape[0 if op == "Conv" else 1]
        return columns, weights.size // columns

    def _ratios(self, op, n):
        """At which some results saturate. Those of the extreme columns do not."""
        columns, depth = self._columns_and_depth(op, n)
        ratios = self.random.uniform(0.3, 2, columns) / (90 * depth**0.5)
        ratios[[0, -1]] /= 4 * depth**0.5
        return ratios

    def _bias(self, op, n):
        return self.random.integers(-9000, 9000, self._columns_and_depth(op, n)[0], np.int32)

    def _model_of(self, lines):
        model = model_of(" ".join(lines), self.inputs, 21, **self.stored)
        model.opset_import.append(onnx.helper.make_opsetid("deploykit", 1))
        return model


def quantized_layers(seed):
    layers = Layers(seed)
    size, padded = layers.size, "<pads=[1, 1, 1, 1]"
    depth = size(20_000, 30_000)
    layers.add_onnx("MatMul", [(size(3, 12), depth), (depth, size(17, 40))], ("int8", "int8"))
    channels = size(1, 4)
    shapes = [(3, channels, 7, 6), (size(5, 30), channels, 3, 3)]
    layers.add_onnx("Conv", shapes, ("uint8", "uint8"), f"{padded}, strides=[2, 1]>", 131, True)
    channels = size(17, 40)
    shapes, window = [(3, channels, 4, 11), (channels, 1, 3, 3)], f"{padded}, group={channels}>"
    layers.add_tflite("Conv", shapes, window)
    depth = size(1, 70)
    layers.add_tflite("MatMul", [(1, depth), (depth, size(20, 70))], rounding="away")
    return layers


def add_plain_sums(layers):
    size = layers.size
    depth, short, channels = size(30, 500), size(1, 9), size(1, 12)
    shapes = [(size(3, 12), depth), (depth, size(3, 40))]
    layers.add_sums("MatMul", shapes, "uint8", is_stored=False)
    layers.add_sums("MatMul", [(size(3, 12), short), (short, size(3, 40))], "int8")
    shapes = [(3, channels, 5, 7), (size(3, 40), channels, 3, 3)]
    layers.add_sums("Conv", shapes, "uint8", "<pads=[1, 1, 1, 1]>")
