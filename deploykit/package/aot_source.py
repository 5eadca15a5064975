"""What the C source of an exported model is filled in with: its tables, and its steps."""

from collections.abc import Iterator

from deploykit.compiler.backends.aot.frame import WORKSPACE, Frame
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


def source_values(frame: Frame) -> dict[str, object]:
    """For the template of model.c."""
    places: list[tuple[int, int]] = []
    rows = []
    for call in frame.plan.calls:
        arguments = call.arguments if call.tasks is None else [0, call.tasks, *call.arguments]
        rows.append((len(places), len(arguments), int(call.tasks is not None), call.private))
        places += map(frame.place, arguments)
    numbers = {call: number for number, call in enumerate(frame.plan.calls)}
    return {
        "workspace_word": WORKSPACE,
        "places": places,
        "calls": rows,
        "most_arguments": max((row[1] for row in rows), default=0) + 2,
        "lines": [line for step in frame.plan.steps for line in _lines(step, frame, numbers)],
    }


def _lines(step: Step, frame: Frame, numbers: dict[Call, int]) -> Iterator[str]:
    def address(operand: Operand) -> str:
        return "AT({}, {})".format(*frame.place(operand))

    def setting(variable: Variable, value: str, least: int | None, most: int | None) -> list[str]:
        lines = [f"value = {value};"]
        if least is not None:
            lines.append(f"if (value < {least}) return {Status.BAD_DATA};")
        if most is not None:
            lines.append(f"if (value > {most}) return {Status.TOO_LARGE};")
        return [*lines, f"run.frame[{frame.place(variable)[0]}] = value;"]

    match step:
        case Call():
            yield f"if (call(&run, {step.symbol}, {numbers[step]})) return {Status.BAD_DATA};"
        case Copy(source, target, start):
            place = f"{address(target)} + {start} * {target.itemsize}"
            # A caller may pass one array as an input and as an output.
            function = (
                "memmove" if source.block.is_callers and target.block.is_callers else "memcpy"
            )
            yield f"{function}({place}, {address(source)}, {source.count} * {source.itemsize});"
        case SetSize():
            yield from setting(step.variable, step.value, step.least, step.most)
        case ReadSize():
            entry = f"((const int64_t*){address(step.vector)})[{step.position}]"
            yield from setting(step.variable, entry, 0, step.most)
        case Require():
            yield f"if (!({step.condition})) return {Status.BAD_DATA};"
        case TellSize():
            yield f"{step.place} = {step.size};"
        case Control(kind, Operand() as condition):
            yield f"{kind} (*{address(condition)}) {{"
        case Control(kind):
            yield "} else {" if kind == "else" else "}"
