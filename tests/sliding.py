"""Seeded models over a sliding window, and what the model itself gives on each window."""

import numpy as np
from helpers import model_of

from deploykit.reference.onnx_runtimes import Reference


def windows_of(rows, length, axis, step, fill=0):
    """Each step's new rows, with the window that ends in them."""
    blank = np.full([*rows.shape[:axis], length, *rows.shape[axis + 1 :]], fill, rows.dtype)
    padded = np.concatenate([blank, rows], axis)
    for end in range(length + step, padded.shape[axis] + 1, step):
        yield padded.take(range(end - step, end), axis), padded.take(range(end - length, end), axis)


class Network:
    """Random layers on [1, channels, time, width], whose input is `x`."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.length, self.step = self.pick(37, 48, 64), self.pick(1, 2, 3, 4, 4, 8, 12)
        self.x = self.normal(1, 3, self.length, 4)
        self._lines, self._stored = [], {}
        value = "x"
        for _ in range(self.pick(2, 4, 6)):
            layers = self.conv, self.conv, self.pool, self.branches, self.padding, self.detour
            value = self.pick(*layers)(value)
        self._lines.append(f"y = Identity({self.pick(*[str] * 2, self.ending)(value)})")

    def model(self):
        return model_of("\n".join(self._lines), {"x": self.x}, **self._stored)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def add(self, op_type, *operands, **attributes):
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"c{len(self._stored)}")
            if not isinstance(operand, str):
                self._stored[names[-1]] = operand
        settings = ", ".join(f"{k}={v!r}".replace("'", '"') for k, v in attributes.items())
        settings, result = f"<{settings}>" if settings else "", f"v{len(self._lines)}"
        self._lines.append(f"{result} = {op_type}{settings}({', '.join(names)})")
        return result

    def shape(self, value):
        model = model_of(
            "\n".join([*self._lines, f"y = Identity({value})"]), {"x": self.x}, **self._stored
        )
        return Reference(model, ["y"], threads=1).run({"x": self.x})["y"].shape

    def window(self, value, dilates=True):
        """The attributes of one that fits."""
        size, dilation = self.pick(1, 2, 3, 3), self.pick(1, 1, 2, 5) if dilates else 1
        if (size - 1) * dilation >= self.shape(value)[2]:
            size = 1
        window = {"kernel_shape": [size, 3], "strides": [self.pick(1, 1, 1, 2, 3), 1]}
        if dilation == 1 and size >= window["strides"][0] and self.random.random() < 0.2:
            return window | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER")}
        before, after = self.pick(*[(0, 0)] * 5, (size - 1, 0), (size // 2, size // 2))
        return window | {"pads": [before, 1, after, 1], "dilations": [dilation, 1]}

    def conv(self, value):
        window, channels = self.window(value), self.shape(value)[1]
        group = self.pick(1, 1, channels)
        count = channels if group > 1 else self.pick(2, 5)
        filters = self.normal(count, channels // group, *window["kernel_shape"]) / 3
        sums = self.add("Conv", value, filters, self.normal(count), group=group, **window)
        return self.add(self.pick("Relu", "Tanh", "LeakyRelu"), sums)

    def pool(self, value):
        window = self.window(value, dilates=False)
        window.pop("dilations", None)
        rounds_up = int("pads" in window and window["kernel_shape"][0] == 3 and self.pick(0, 1))
        return self.add(self.pick("MaxPool", "AveragePool"), value, ceil_mode=rounds_up, **window)

    def branches(self, value):
        """They are cut to one length, each at a place of its own."""
        channels = self.shape(value)[1]
        size = min(self.pick(2, 3, 4), self.shape(value)[2])
        filtered = self.add("Conv", value, self.normal(channels, channels, size, 1) / 3)
        sides = [self.pick(value, self.pool(value)), filtered]
        length = min(self.shape(side)[2] for side in sides)
        for i, side in enumerate(sides):
            start = int(self.random.integers(self.shape(side)[2] - length + 1))
            sides[i] = self.add("Slice", side, [start], [start + length], [2])
        if self.random.random() < 0.3:
            return self.add("Concat", *sides, axis=1)
        return self.add(self.pick("Add", "Mul", "Max"), *sides)

    def padding(self, value):
        before, after = self.pick((0, 0), (2, 0), (1, 1), (0, 1))
        mode = self.pick("constant", "edge")
        return self.add("Pad", value, [0, 0, before, 1, 0, 0, after, 0], mode=mode)

    def detour(self, value):
        """Layers on each row, with time on another axis."""
        _, channels, length, width = self.shape(value)
        rows = self.add("Transpose", value, perm=[0, 2, 1, 3])
        sizes = self.add("Concat", self.add("Shape", rows, end=2), [-1], axis=0)
        rows = self.add("Reshape", rows, sizes)
        rows = self.add("MatMul", rows, self.normal(channels * width, 8) / 3)
        rows = self.add("Softmax", rows, axis=self.pick(2, 2, 1))
        rows = self.add("Add", rows, self.normal(self.pick(1, 1, length), 8))
        rows = self.add("Reshape", rows, [1, length, 2, 4])
        return self.add("Transpose", rows, perm=[0, 2, 1, 3])

    def ending(self, value):
        return self.pick(
            lambda: self.add("Gather", value, -1, axis=2),
            lambda: self.add("Gather", value, -1, axis=2),
            lambda: self.add("Slice", value, [-5, 1], [99, 3], [2, 3], [2, 1]),
            lambda: self.add("GlobalAveragePool", value),
            lambda: self.add("ReduceMax", value, [1], keepdims=0),
            lambda: self.add("Flatten", value),
        )()
