"""Chains of operators that move data, on tensors that outgrow the first-level cache.

Those get tiles, prefetches and merged axes, which the small tensors of the random graphs do not.
NumPy gives the answers. All values are small whole numbers, so they are exact.
"""

import math
import os

import numpy as np
import pytest
from differential.runner import Runner
from helpers import model_of, schedules_of

CHAINS = int(os.environ.get("DEPLOYKIT_TEST_EXAMPLES", "6"))
PROFILES = os.environ.get("DEPLOYKIT_TEST_PROFILES", "host armeb").split()
SIZES = (1, 1, 2, 3, 3, 4, 5, 8, 12, 16, 17, 24, 33, 48, 70, 130, 520, 2100)
MOST_ELEMENTS = 200_000


class Chain:
    """Each method adds nodes behind the last value, and returns what they should give."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dtype = self.pick(np.float32, np.float32, np.float32, np.int32, np.uint8)
        self.nodes, self.inputs, self.constants = [], {}, {}
        shape = ()
        while not 9_000 < math.prod(shape) < 60_000:
            shape = [self.pick(*SIZES) for _ in range(self.pick(2, 3, 4, 4))]
        self.name, self.x = self.given(shape)
        steps = [self.transpose, self.transpose, self.reshape, self.reshape, self.pad, self.concat]
        steps += [self.slice, self.gather, self.assign, self.maximum, self.reduce, self.pool]
        for _ in range(self.pick(1, 2, 3, 5, 8)):
            if self.x.ndim and self.x.size < MOST_ELEMENTS:
                self.x = np.asarray(self.pick(*steps)(self.x, self.below(self.x.ndim)))
        self.nodes.append(f"y = Identity({self.name})")

    def pick(self, *options):
        return options[self.below(len(options))]

    def below(self, end):
        return int(self.random.integers(end))

    def given(self, shape):
        """A new input, which may lie in memory in another order."""
        name, order = f"x{len(self.inputs)}", list(range(len(shape)))
        array = self.random.integers(0, 100, shape).astype(self.dtype)
        if self.below(2):
            self.random.shuffle(order)
        self.inputs[name] = np.ascontiguousarray(array.transpose(np.argsort(order)))
        self.nodes.append(f"t{name} = Transpose<perm={order}>({name})")
        return f"t{name}", array

    def constant(self, value, dtype=np.int64):
        self.constants[f"c{len(self.constants)}"] = np.array(value, dtype)
        return f"c{len(self.constants) - 1}"

    def add(self, operator, *others, before=()):
        result = f"v{len(self.nodes)}"
        self.nodes.append(f"{result} = {operator}({', '.join([*before, self.name, *others])})")
        self.name = result

    def span(self, size):
        start = self.below(size)
        return self.pick(slice(0, size), slice(start, start + 1 + self.below(size - start)))

    def transpose(self, x, _):
        order = self.random.permutation(x.ndim).tolist()
        self.add(f"Transpose<perm={order}>")
        return x.transpose(order)

    def reshape(self, x, axis):
        merged = self.pick(1, 2, 2, 3)
        size = math.prod(x.shape[axis : axis + merged])
        factor = self.pick(*(n for n in (1, 2, 3, 4, 5, 8, 11, size) if size % n == 0))
        parts = [factor, size // factor] if x.ndim < 5 and self.below(3) else [size]
        shape = [*x.shape[:axis], *parts, *x.shape[axis + merged :]]
        self.add("Reshape", self.constant(shape))
        return x.reshape(shape)

    def pad(self, x, _):
        widths = [[self.pick(0, 0, 0, 1, 2) for _ in x.shape] for _ in range(2)]
        self.add("Pad", self.constant(widths[0] + widths[1]), self.constant(7, self.dtype))
        return np.pad(x, np.transpose(widths), constant_values=7)

    def concat(self, x, axis):
        length = self.pick(1, x.shape[axis], 1 + self.below(x.shape[axis]))
        name, other = self.given([*x.shape[:axis], length, *x.shape[axis + 1 :]])
        if self.below(2):
            self.add(f"Concat<axis={axis}>", name)
            return np.concatenate([x, other], axis)
        self.add(f"Concat<axis={axis}>", before=[name])
        return np.concatenate([other, x], axis)

    def slice(self, x, axis):
        span, step = self.span(x.shape[axis]), self.pick(1, 1, 2)
        self.add("Slice", *(self.constant([n]) for n in (span.start, span.stop, axis, step)))
        return x.take(range(span.start, span.stop, step), axis)

    def gather(self, x, axis):
        size = x.shape[axis]
        places = self.pick(self.below(size) - size, np.arange(2 * size) // 2, [size - 1, 0, 0])
        self.add(f"Gather<axis={axis}>", self.constant(places))
        return x.take(places, axis)

    def assign(self, x, axis):
        """To a box, as PyTorch exports it. Sometimes its places are out of order."""
        box = tuple(self.span(size) for size in x.shape[: axis + 1])
        places = np.stack(np.mgrid[box], -1)[:: self.pick(1, 1, -1)]
        name, updates = self.given(x[box].shape)
        self.add("ScatterND", self.constant(places), name)
        result = x.copy()
        result[tuple(np.moveaxis(places, -1, 0))] = updates
        return result

    def maximum(self, x, _):
        name, other = self.given([self.pick(size, size, 1) for size in x.shape])
        self.add("Max", name)
        return np.maximum(x, other)

    def reduce(self, x, axis):
        keeps, is_sum = self.below(2), self.dtype != np.uint8 and self.below(2)
        if is_sum and x.astype(np.int64).sum(axis).max() >= 2**24:
            return x
        self.add(f"Reduce{'Sum' if is_sum else 'Max'}<keepdims={keeps}>", self.constant([axis]))
        return (np.sum if is_sum else np.max)(x, axis, keepdims=bool(keeps)).astype(x.dtype)

    def pool(self, x, _):
        if x.ndim != 4 or self.dtype == np.int32:
            return x
        stride = self.pick(1, 2)
        self.add(f"MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[{stride},{stride}]>")
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        return windows[:, :, ::stride, ::stride].max((-2, -1))


@pytest.mark.parametrize("name", PROFILES)
def test_seeded_chains(name):
    with Runner(name, also_aot=True) as runner:
        for seed in range(CHAINS):
            chain = Chain([seed, *name.encode()])

            def judge(outputs, expected=chain.x):
                return None if np.array_equal(outputs["y"], expected) else "y differs"

            model = model_of(" ".join(chain.nodes), chain.inputs, **chain.constants)
            outcome = runner.run(model, chain.inputs, judge)
            shapes = [array.shape for array in chain.inputs.values()]
            assert outcome.status == "passed", (seed, outcome, shapes, chain.nodes)


def test_a_shuffle_of_channels_between_convolutions_keeps_them_last():
    """So it is one copy, and neither convolution needs a transposition of its own."""
    body = """
        first = Transpose<perm=[0,3,1,2]>(x)  a = Conv(first, w)
        groups = Reshape(a, split)  swapped = Transpose<perm=[0,2,1,3,4]>(groups)
        shuffled = Reshape(swapped, whole)  b = Conv(shuffled, w)  y = Transpose<perm=[0,2,3,1]>(b)
    """
    inputs, w = {"x": np.zeros((1, 5, 6, 8), np.float32)}, np.ones((8, 8, 1, 1), np.float32)
    model = model_of(body, inputs, w=w, split=[1, 2, 4, 5, 6], whole=[1, 8, 5, 6])
    assert [s for s in schedules_of(model, "host") if s != "view"] == ["tiled", "generic", "tiled"]
