"""A plan as C, in the terms of native/plan/plan.h: its tables, and its steps."""

import math
from collections.abc import Iterator, Sequence

from deploykit.compiler.backends.aot.frame import Frame
from deploykit.compiler.backends.aot.plan import (
    Call,
    Control,
    Copy,
    Operand,
    ReadSize,
    Require,
    SetSize,
    Status,
    Step,
    TellSize,
    Variable,
)
from deploykit.data.max_shapes import MAX_ELEMENTS

_MOST_INLINE_BYTES = 256


def c_struct(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def c_array(declaration: str, entries: Sequence[object]) -> str:
    lines = "".join(f"    {entry},\n" for entry in entries)
    return f"static {declaration}[] = {{\n{lines}}};"


def tables_of(frame: Frame) -> str:
    places: list[tuple[int, int]] = []
    rows = []
    for call in frame.plan.calls:
        arguments = call.arguments if call.tasks is None else [0, call.tasks, *call.arguments]
        rows.append((len(places), len(arguments), int(call.tasks is not None), call.private))
        places += map(frame.place, arguments)
    symbols = dict.fromkeys(call.symbol for call in frame.plan.calls)
    most_arguments = max((row[1] for row in rows), default=0) + 2
    parts = [
        *(f"HIDDEN Stage {symbol};" for symbol in symbols),
        f"enum {{ kFirstSize = {frame.first_size}, kMostArguments = {most_arguments} }};",
        c_array("const Place kPlaces", [c_struct(*place) for place in places]),
        c_array("const Call kCalls", [c_struct(*row) for row in rows]),
    ]
    return "\n".join(parts)


def steps_of(frame: Frame, steps: Sequence[Step], then: Sequence[str] = ()) -> str:
    """The body of a function that has a `run`, and that returns a status.

    The runner defines `call`, and what each fault returns: `too_small`, `too_large` and `unequal`.
    """
    numbers = {call: number for number, call in enumerate(frame.plan.calls)}
    lines = [line for step in steps for line in _lines(step, frame, numbers)]
    start = ["(void)run;", "__attribute__((unused)) int64_t value;"]
    return "\n".join(f"  {line}" for line in (*start, *lines, *then, f"return {Status.OK};"))


def _is_short(copy: Copy) -> bool:
    """Such as a loop's state, for which a call of memcpy would cost more than the copy."""
    source = copy.source
    fixed = [size for size in source.shape if isinstance(size, int)]
    if len(fixed) < len(source.shape) or source.block.is_callers or copy.target.block.is_callers:
        return False
    return math.prod(fixed) * source.itemsize <= _MOST_INLINE_BYTES


def _lines(step: Step, frame: Frame, numbers: dict[Call, int]) -> Iterator[str]:
    def address(operand: Operand) -> str:
        return "AT({}, {})".format(*frame.place(operand))

    def setting(variable: Variable, value: str, least: int | None, most: int | None) -> list[str]:
        lines = [f"value = {value};"]
        if least is not None:
            lines.append(f"if (value < {least}) return too_small();")
        if most is not None:
            lines.append(f"if (value > {min(most, MAX_ELEMENTS)}) return too_large();")
        return [*lines, f"run->frame[{frame.place(variable)[0]}] = value;"]

    match step:
        case Call():
            fails = f"call(run, {step.symbol}, {numbers[step]})"
            if step.unless:
                fails = f"!{step.unless} && {fails}"
            yield f"if ({fails}) return {Status.BAD_DATA};"
        case Copy(source, target, start):
            place = f"{address(target)} + {start} * {target.itemsize}"
            size = f"{source.count} * {source.itemsize}"
            # A caller may pass one array as an input and as an output.
            if source.block.is_callers and target.block.is_callers:
                yield f"__builtin_memmove({place}, {address(source)}, {size});"
            elif _is_short(step):
                alignment = frame.plan.alignment if start == 0 else target.itemsize
                yield f"COPY_INLINE({place}, {address(source)}, {size}, {alignment});"
            else:
                yield f"__builtin_memcpy({place}, {address(source)}, {size});"
        case SetSize():
            yield from setting(step.variable, step.value, step.least, step.most)
        case ReadSize():
            entry = f"((const int64_t*){address(step.vector)})[{step.position}]"
            yield from setting(step.variable, entry, 0, step.most)
        case Require():
            yield f"if (!({step.condition})) return unequal({step.found}, {step.needed});"
        case TellSize():
            yield f"{step.place} = {step.size};"
        case Control(kind, Operand() as condition):
            yield f"{kind} (*{address(condition)}) {{"
        case Control(kind):
            yield "} else {" if kind == "else" else "}"
