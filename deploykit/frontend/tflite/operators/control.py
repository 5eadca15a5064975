"""Branches, loops, calls of subgraphs, and resource variables."""

from collections.abc import Sequence

from deploykit.errors import Unsupported
from deploykit.frontend.tflite.builder import Body, Value
from deploykit.frontend.tflite.call import Call, Context, Handle, Operand, Translator
from deploykit.frontend.tflite.file import Operator, Tensor
from deploykit.frontend.tflite.inference import Shape

_SUBGRAPH_FIELDS = ("init", "then", "else", "cond", "body", "decomposition")

Variable = Handle | Tensor


def subgraphs_called(operator: Operator) -> list[int]:
    found = (getattr(operator.options, f"{name}SubgraphIndex", None) for name in _SUBGRAPH_FIELDS)
    return [index for index in found if index is not None]


def _arguments(call: Call, start: int = 0) -> list[Operand]:
    return [operand for operand in call.operands[start:] if operand]


def _tensors(operands: Sequence[Operand]) -> list[Value]:
    if not all(isinstance(operand, Value) for operand in operands):
        raise Unsupported("it passes on a resource or a complex number, which is not supported")
    return [operand for operand in operands if isinstance(operand, Value)]


def _common(first: Shape | None, second: Shape | None) -> Shape | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _changed(context: Context, before: dict[Variable, Value]) -> list[Variable]:
    return [key for key, value in context.state.items() if before.get(key) is not value]


def _if(call: Call) -> list[Operand]:
    context, builder, options = call.context, call.builder, call.options("If")
    subgraphs = options.thenSubgraphIndex, options.elseSubgraphIndex
    condition, arguments = call[0].reshape(), _arguments(call, 1)
    if condition.array is not None:
        return context.call(subgraphs[0 if condition.array else 1], arguments)
    before, branches, states = dict(context.state), list[Body](), []
    changed: dict[Variable, None] = {}
    for subgraph in subgraphs:
        with builder.nested() as branch:
            branch.outputs = _tensors(context.call(subgraph, arguments))
        changed |= dict.fromkeys(_changed(context, before))
        branches.append(branch)
        states.append(context.state)
        context.state = dict(before)
    for branch, state in zip(branches, states, strict=True):
        with builder.nested(branch):
            branch.outputs += [state.get(key) or context.initial(key) for key in changed]
            branch.outputs = [builder.copy(value) for value in branch.outputs]
    pairs = list(zip(branches[0].outputs, branches[1].outputs, strict=False))
    if len(branches[0].outputs) != len(branches[1].outputs) or any(
        a.dtype != b.dtype for a, b in pairs
    ):
        raise Unsupported("its branches give results of different types")
    results = [builder.unknown(a.dtype, _common(a.dims, b.dims)) for a, b in pairs]
    if results:
        builder.append(
            "If", [condition], results, {"then_branch": branches[0], "else_branch": branches[1]}
        )
    count = len(results) - len(changed)
    context.state.update(zip(changed, results[count:], strict=True))
    return list(results[:count])


def _while(call: Call) -> list[Operand]:
    """Translates the body until it is known which sizes and which variables it changes."""
    context, builder, options = call.context, call.builder, call.options("While")
    arguments, subgraph = _arguments(call), context.file.subgraph(options.bodySubgraphIndex)
    if not len(arguments) == len(subgraph.inputs) == len(subgraph.outputs):
        raise Unsupported("its body does not give back what it takes")
    # Weights are passed round unchanged, and must stay constants.
    moving = [i for i, tensor in enumerate(subgraph.inputs) if subgraph.outputs[i] is not tensor]

    def goes_on(operands: Sequence[Operand]) -> Value:
        return _tensors(context.call(options.condSubgraphIndex, operands))[0].reshape()

    def with_moving(values: Sequence[Value]) -> list[Operand]:
        replaced = dict(zip(moving, values, strict=False))
        return [replaced.get(i, argument) for i, argument in enumerate(arguments)]

    starts, before = goes_on(arguments), dict(context.state)
    first, variables = _tensors([arguments[i] for i in moving]), list[Variable]()
    shapes = [value.dims for value in first]
    while True:
        carried = [builder.unknown(v.dtype, shape) for v, shape in zip(first, shapes, strict=True)]
        context.state = before | dict(zip(variables, carried[len(moving) :], strict=True))
        with builder.nested() as body:
            made = context.call(options.bodySubgraphIndex, with_moving(carried))
            condition = goes_on(made)
            last = _tensors([made[i] for i in moving]) + [context.state[key] for key in variables]
            body.inputs = [builder.unknown("int64", ()), builder.unknown("bool", ()), *carried]
            body.outputs = [builder.copy(value) for value in (condition, *last)]
        found = [key for key in _changed(context, before) if key not in variables]
        widened = [_common(shape, value.dims) for shape, value in zip(shapes, last, strict=True)]
        if widened == shapes and not found:
            break
        added = [before.get(key) or context.initial(key) for key in found]
        variables, first = variables + found, first + added
        shapes = widened + [value.dims for value in added]
    results = [builder.unknown(value.dtype, value.dims) for value in carried]
    if not results:
        raise Unsupported("its body changes nothing, so it would never end")
    builder.append("Loop", [None, starts, *first], results, {"body": body})
    context.state = before | dict(zip(variables, results[len(moving) :], strict=True))
    return with_moving(results)


def _call_once(call: Call) -> list[Operand]:
    """What it assigns to a variable is that variable's initial value."""
    context, before = call.context, dict(call.context.state)
    context.call(call.options("CallOnce").initSubgraphIndex, [])
    for variable in _changed(context, before):
        if (initial := context.state[variable].array) is None:
            raise Unsupported(f"the initial value of '{variable.name}' is not a constant")
        context.declare(variable, initial)
    return []


def _composite(call: Call) -> list[Operand]:
    subgraph = call.options("StableHLOComposite").decompositionSubgraphIndex
    return call.context.call(subgraph, _arguments(call))


def _variable_handle(call: Call) -> Handle:
    options = call.options("VarHandle")
    parts = (
        part.decode(errors="replace") for part in (options.container, options.sharedName) if part
    )
    return Handle("/".join(parts))


def _handle(call: Call) -> Handle:
    if not isinstance(handle := call.operands[0], Handle):
        raise Unsupported("its first input must be a resource")
    return handle


def _read_variable(call: Call) -> Value:
    if (handle := _handle(call)) not in call.context.state:
        raise Unsupported(f"nothing gives the variable '{handle.name}' a value before it is read")
    return call.context.state[handle]


def _assign_variable(call: Call) -> list[Operand]:
    call.context.state[_handle(call)] = call[1]
    return []


TRANSLATORS: dict[str, Translator] = {
    "ASSIGN_VARIABLE": _assign_variable,
    "CALL_ONCE": _call_once,
    "IF": _if,
    "READ_VARIABLE": _read_variable,
    "STABLEHLO_COMPOSITE": _composite,
    "VAR_HANDLE": _variable_handle,
    "WHILE": _while,
}
