"""RNN and SVDF, and the loop over time that every recurrent operator shares."""

from collections.abc import Callable, Sequence

from deploykit.errors import Unsupported
from deploykit.frontend.tflite import fixed_point
from deploykit.frontend.tflite.builder import END, Value
from deploykit.frontend.tflite.call import Call, Translator
from deploykit.frontend.tflite.operators import products
from deploykit.frontend.tflite.operators.activations import activated

Step = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""From one time's row and the states, to the next states. The first of those is the result."""


def over_time(
    call: Call, step: Step, rows: Value, states: Sequence[int], is_backward: bool = False
) -> Value:
    """`rows` has time first, as has the result. `states` are the inputs that are variables."""
    builder, first = call.builder, [call[index] for index in states]
    if is_backward:
        rows = rows.cut(0, -1, -END, -1)
    if rows.shape[0] == 1:
        last = list(step(rows.take(0), first))
        results = last[0].unsqueeze(0)
    else:
        with builder.nested() as body:
            row = builder.unknown(rows.dtype, rows.shape[1:])
            carried = [builder.unknown(state.dtype, state.dims) for state in first]
            made = step(row, carried)
            body.inputs = [*carried, row]
            body.outputs = [builder.copy(value) for value in (*made, made[0])]
        last = [builder.unknown(state.dtype, state.dims) for state in first]
        results = builder.unknown(last[0].dtype, (rows.shape[0], *last[0].shape))
        builder.append(
            "Scan", [*first, rows], [*last, results], {"body": body, "num_scan_inputs": 1}
        )
    for index, value in zip(states, last, strict=True):
        assign(call, index, value)
    return results.cut(0, -1, -END, -1) if is_backward else results


def assign(call: Call, index: int, value: Value) -> None:
    if not call.tensor(index).is_variable:
        raise Unsupported(f"its state '{call.tensor(index).name}' is not a variable")
    call.context.state[call.tensor(index)] = value


def time_first(call: Call, x: Value) -> Value:
    """An operator's input with time first. Given its result, this puts that in the file's order."""
    return x if call.operator.options.timeMajor else x.transpose(1, 0, 2)


def linear(call: Call, x: Value, index: int) -> Value:
    is_asymmetric = call.operator.options.asymmetricQuantizeInputs
    return products.linear(x, call[index], call.tensor(index), is_asymmetric)


def joined(call: Call, forward: Value, backward: Value) -> list[Value]:
    """The results of a bidirectional operator."""
    results = [time_first(call, each) for each in (forward, backward)]
    return [call.builder.concat(results, 2)] if call.operator.options.mergeOutputs else results


def _rnn_over(call: Call, x: Value, weights: int, is_backward: bool = False) -> Value:
    """The input `weights` is followed by the recurrent weights, the bias and the state."""
    if x.dtype != "float32":
        raise call.unsupported_types()

    def step(row: Value, states: Sequence[Value]) -> list[Value]:
        return [activated(row + linear(call, states[0], weights + 1), call.activation)]

    return over_time(
        call, step, linear(call, x, weights) + call[weights + 2], [weights + 3], is_backward
    )


def _bidirectional_rnn(call: Call) -> list[Value]:
    if call.has(9):
        raise Unsupported("an auxiliary input is not supported")
    x = time_first(call, call[0])
    return joined(call, _rnn_over(call, x, 1), _rnn_over(call, x, 5, is_backward=True))


def _svdf(call: Call) -> Value:
    x, time_weights, state = call[0], call[2], call[4]
    source, result = call.tensor(0), call.result
    filters, memory = time_weights.fixed(0), time_weights.fixed(1)
    if x.dtype == "float32":
        features = linear(call, x, 1)
        if time_weights.dtype != "float32":
            time_weights = time_weights.cast("int8").cast("float32") * call.tensor(2).scale
    else:
        sums = products.integer_linear(x, source, call[1], call.tensor(1))
        ratio = float(source.scale) * float(call.tensor(1).scale) / float(call.tensor(4).scale)
        features = fixed_point.rescale_to(sums, ratio, call.tensor(4))
    older = state.reshape(-1, filters, memory).cut(2, 1, END)
    history = call.builder.concat([older, features.unsqueeze(2)], 2)
    assign(call, 4, history.reshape(-1, filters * memory))
    wide = "float32" if x.dtype == "float32" else "int32"
    terms = history.cast(wide) * time_weights.cast(wide)
    rank = max(1, call.options("SVDF").rank)
    sums = terms.reshape(-1, filters // rank, rank * memory).reduce("Sum", [2], keep=False)
    sums = sums + call[3] if call.has(3) else sums
    if x.dtype == "float32":
        return activated(sums, call.activation)
    # LiteRT demands a RELU here, and leaves it to the range of the result.
    return fixed_point.rescale_to(
        sums,
        float(call.tensor(4).scale) * float(call.tensor(2).scale) / float(result.scale),
        result,
    )


TRANSLATORS: dict[str, Translator] = {
    "BIDIRECTIONAL_SEQUENCE_RNN": _bidirectional_rnn,
    "RNN": lambda call: _rnn_over(call, call[0].unsqueeze(0), 1).take(0),
    "SVDF": _svdf,
    "UNIDIRECTIONAL_SEQUENCE_RNN": lambda call: time_first(
        call, _rnn_over(call, time_first(call, call[0]), 1)
    ),
}
