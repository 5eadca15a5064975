"""RNN, GRU and LSTM, written out step by step. Every step shares the same few kernels."""

from collections.abc import Callable

import numpy as np

from deploykit.compiler import dims
from deploykit.compiler.operators.context import Context, Converter, Node, reshaped
from deploykit.compiler.values import Constant, Value, from_dims, scalar

MAX_STEPS = 1024

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class _Direction:
    def __init__(self, context: Context, node: Node, number: int, data: Value) -> None:
        self.context, self.node, self.number, self.apply = context, node, number, context.apply
        self.size, defaults = node[2].shape[-1], _ACTIVATIONS[node.proto.op_type]
        self.names = node.attributes.get("activations", defaults * 2)[number * len(defaults) :]
        self.recurrence = self.apply("Transpose", self.own(node[2]), perm=[1, 0])
        width, given = self.recurrence.shape[1], node.optional(3)
        bias = self.own(given) if given else Constant(np.zeros(2 * width, data.dtype))
        self.hidden_bias = self.cut(bias, width, 2 * width)
        weights = self.apply("Transpose", self.own(node[1]), perm=[1, 0])
        self.projected = self.apply(
            "Add", self.apply("MatMul", data, weights), self.cut(bias, 0, width)
        )

    def own(self, value: Value, axis: int = 0) -> Value:
        return self.apply("Gather", value, Constant(np.array(self.number)), axis=axis)

    def cut(self, value: Value, start: int, end: int) -> Value:
        return _columns(self.context, value, start, end)

    def gate(self, value: Value, index: int, count: int = 1) -> Value:
        return self.cut(value, index * self.size, (index + count) * self.size)

    def activate(self, which: int, value: Value, clipped: bool = True) -> Value:
        if clipped and (limit := self.node.attributes.get("clip")):
            value = self.apply("Clip", value, *(scalar(x, value.dtype) for x in (-limit, limit)))
        return self.apply(self.names[which].capitalize(), value)

    def recur(self, hidden: Value, first: int, count: int) -> Value:
        weights, bias = (
            self.context.once(_columns, v, first * self.size, (first + count) * self.size)
            for v in (self.recurrence, self.hidden_bias)
        )
        return self.apply("Add", self.apply("MatMul", hidden, weights), bias)

    def rnn(self, given: Value, hidden: Value) -> list[Value]:
        return [self.activate(0, self.apply("Add", self.recur(hidden, 0, 1), given))]

    def gru(self, given: Value, hidden: Value) -> list[Value]:
        apply = self.apply
        gates = self.activate(0, apply("Add", self.recur(hidden, 0, 2), self.gate(given, 0, 2)))
        update, reset = self.gate(gates, 0), self.gate(gates, 1)
        if self.node.attributes.get("linear_before_reset"):
            recalled = apply("Mul", self.recur(hidden, 2, 1), reset)
        else:
            recalled = self.recur(apply("Mul", reset, hidden), 2, 1)
        fresh = self.activate(1, apply("Add", recalled, self.gate(given, 2)))
        return [apply("Add", fresh, apply("Mul", update, apply("Sub", hidden, fresh)))]

    def lstm(self, given: Value, hidden: Value, cell: Value) -> list[Value]:
        apply, peepholes = self.apply, self.node.optional(7)
        gates = apply("Add", self.recur(hidden, 0, 4), given)

        def opened(index: int, seen: Value) -> Value:
            value = self.gate(gates, index)
            if peepholes:
                value = apply(
                    "Add", value, apply("Mul", self.gate(self.own(peepholes), index), seen)
                )
            return self.activate(0, value)

        entry = opened(0, cell)
        coupled = self.node.attributes.get("input_forget")
        kept = apply("Sub", scalar(1, entry.dtype), entry) if coupled else opened(2, cell)
        cell = apply(
            "Add",
            apply("Mul", kept, cell),
            apply("Mul", entry, self.activate(1, self.gate(gates, 3))),
        )
        return [apply("Mul", opened(1, cell), self.activate(2, cell, clipped=False)), cell]

    def run(self, backwards: bool) -> list[Value]:
        """The outputs as [step, 1, batch, size], then each last state as [1, batch, size]."""
        node, apply, (steps, batch, _) = self.node, self.apply, self.projected.shape
        zero = scalar(0, self.projected.dtype)
        initial = [node.optional(5), *[node.optional(6)] * (node.proto.op_type == "LSTM")]
        blank = apply("Expand", zero, from_dims([batch, self.size]))
        states = [self.own(v, node.attributes.get("layout", 0)) if v else blank for v in initial]
        advance: Callable[..., list[Value]] = getattr(self, node.proto.op_type.lower())
        outputs = {}
        for step in reversed(range(steps)) if backwards else range(steps):
            fresh = advance(apply("Gather", self.projected, Constant(np.array(step))), *states)
            outputs[step] = fresh[0]
            if lengths := node.optional(4):
                live = apply(
                    "Greater",
                    reshaped(self.context, lengths, [batch, 1]),
                    scalar(step, lengths.dtype),
                )
                outputs[step] = apply("Where", live, fresh[0], zero)
                fresh = [apply("Where", live, *pair) for pair in zip(fresh, states, strict=True)]
            states = fresh
        rows = [reshaped(self.context, outputs[i], [1, 1, batch, self.size]) for i in range(steps)]
        lasts = [reshaped(self.context, state, [1, batch, self.size]) for state in states]
        return [apply("Concat", *rows, axis=0), *lasts]


def _columns(context: Context, value: Value, start: int, end: int) -> Value:
    return context.apply(
        "Slice", value, *(from_dims([n]) for n in (start, end, len(value.shape) - 1))
    )


def _recurrent(context: Context, node: Node) -> list[Value]:
    batch_first, direction = (
        node.attributes.get("layout"),
        node.attributes.get("direction", "forward"),
    )
    data = context.apply("Transpose", node[0], perm=[1, 0, 2]) if batch_first else node[0]
    if not dims.is_static(data.shape[0]) or not 0 < data.shape[0] <= MAX_STEPS:
        raise ValueError(f"its number of steps must be fixed, and at most {MAX_STEPS}")
    if not {name.capitalize() for name in node.attributes.get("activations", [])} <= {
        "Relu",
        "Sigmoid",
        "Tanh",
    }:
        raise ValueError("only Relu, Sigmoid and Tanh are supported as its activations")
    passes = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    runs = [_Direction(context, node, i, data).run(backwards) for i, backwards in enumerate(passes)]
    results = [
        context.apply("Concat", *parts, axis=int(i == 0))
        for i, parts in enumerate(zip(*runs, strict=True))
    ]
    if not batch_first:
        return results
    return [
        context.apply("Transpose", v, perm=[1, 0, 2] if i else [2, 0, 1, 3])
        for i, v in enumerate(results)
    ]


CONVERTERS: dict[str, Converter] = dict.fromkeys(_ACTIVATIONS, _recurrent)
