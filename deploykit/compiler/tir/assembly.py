"""Inline assembly in a kernel, for loops whose order of instructions LLVM would not keep.

TVM has none of its own, but imports functions of LLVM IR and inlines them. So each piece is such a
function. Whatever uses one needs a portable twin, which the host runs in its place.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tvm
from tvm import tirx

from deploykit.compiler.tir import loops
from deploykit.compiler.tir.code import Code, index, load
from deploykit.compiler.tir.stages import Buffer, Expr

_OPERAND = re.compile(r"%([a-z]?)\[(\w+)\]")
_LONGEST_COPIED = 64
# LLVM folds it.
_TEST_OF_BYTE_ORDER = "%is_big = icmp eq i16 bitcast (<2 x i8> <i8 0, i8 1> to i16), 1"


def address(buffer: Buffer, place: Expr) -> Expr:
    """As an operand. It is aligned only as its element is."""
    return tirx.address_of(load(buffer, place))


class Either(NamedTuple):
    """An operand that is one of two addresses, between which TVM cannot choose."""

    condition: Expr
    then: Expr
    otherwise: Expr


def assembly(
    code: Code,
    lines: Sequence[str],
    operands: Mapping[str, Expr],
    clobbers: Sequence[str] = (),
    inputs: Mapping[str, Expr] | None = None,
    outputs: Mapping[str, str] | None = None,
) -> list[Expr]:
    """Runs the lines, which may read and write memory and set the flags. Gives the `outputs`.

    Each of the `operands` is an address or an integer in a general register, which the lines may
    change. They name it as GCC does: `%[name]`, or with a modifier, `%w[name]`.
    `inputs` gives the values in which named registers start, and `outputs` the types of those that
    are results. Any other register that the lines change must be one of the `clobbers`.
    Vectors are ARM's, of 128 bits. Labels must be numbers, as in `1:` and `b.ne 1b`.
    """
    inputs, outputs = inputs or {}, outputs or {}
    values = [index(x) if isinstance(x, int) else x for x in (*operands.values(), *inputs.values())]
    groups = [list(value) if isinstance(value, Either) else [value] for value in values]
    arguments = [argument for group in groups for argument in group]
    results = [code.array(_lanes(dtype), _element(dtype)) for dtype in outputs.values()]
    types = [[_llvm_type(str(argument.ty)) for argument in group] for group in groups]
    function = _function(lines, list(operands), list(inputs), types, outputs, clobbers)
    code.add(
        _called(function, [*arguments, *(address(each, 0) for each in results)], tirx.Evaluate)
    )
    return [
        code.let(load(result, 0, _lanes(dtype)))
        for result, dtype in zip(results, outputs.values(), strict=True)
    ]


def pure_assembly(
    code: Code, lines: Sequence[str], arguments: Sequence[Expr], clobbers: Sequence[str]
) -> Expr:
    """An int32 from others, which touches no memory, so LLVM moves other instructions past it.

    The lines name the arguments from `$1` on. Only the last of them writes the result, `$0`.
    """
    constraints = ",".join(["=r", *("r" for _ in arguments), *(f"~{{{c}}}" for c in clobbers)])
    given, text = ", ".join(f"i32 %a{n}" for n in range(len(arguments))), "\\0A".join(lines)
    call = f'%all = call i32 asm "{text}", "{constraints}"({given}) nounwind memory(none)'
    function = "\n".join([f"({given}) nounwind {{", call, "ret i32 %all", "}"])
    result = code.array(1, "int32")
    code.add(_called(function, arguments, lambda value: loops.store(result, [0], value)))
    return load(result, 0)


def keep_rolled(code: Code) -> None:
    """Keeps LLVM from unrolling the loops around it. It is no instruction, so any CPU takes it."""
    memory = "memory(inaccessiblemem: readwrite)"
    call = f'call void asm sideeffect "", ""() noduplicate nounwind {memory}'
    code.add(_called("\n".join(["() nounwind {", call, "ret i32 0", "}"]), [], tirx.Evaluate))


def _called(
    function: str, arguments: Sequence[Expr], use: Callable[[Expr], loops.Stmt]
) -> loops.Stmt:
    name = "assembly_" + hashlib.sha256(function.encode()).hexdigest()[:16]
    source = tvm.ir.StringImm(f"define i32 @{name}{function}")
    call = tirx.call_extern("int32", name, *arguments)
    return tirx.AttrStmt(0, "pragma_import_llvm", source, use(call))


def _function(
    lines: Sequence[str],
    operands: list[str],
    inputs: list[str],
    groups: list[list[str]],
    outputs: Mapping[str, str],
    clobbers: Sequence[str],
) -> str:
    """What follows the name. It takes the operands, the inputs, and where to put each output.

    `groups` has the type of each operand and input, or the three of an `Either`.
    """
    types = [group[-1] for group in groups]

    def numbered(found: re.Match[str]) -> str:
        modifier, number = found[1], operands.index(found[2])
        return f"${{{number}:{modifier}}}" if modifier else f"${{{number}}}"

    text = "\\0A".join(_OPERAND.sub(numbered, line.replace("$", "$$")) for line in lines)
    # A register that is both is changed, so it is an output even if nothing reads that.
    changed = {name: _llvm_type(dtype) for name, dtype in outputs.items()}
    for name, each in zip(inputs, types[len(operands) :], strict=True):
        changed.setdefault(name, each)
    constraints = [
        *("=&r" for _ in operands),
        *(f"=&{{{name}}}" for name in changed),
        *map(str, range(len(operands))),
        *(str(len(operands) + list(changed).index(name)) for name in inputs),
        *(f"~{{{name}}}" for name in (*clobbers, "cc", "memory") if name not in changed),
    ]
    made = [*types[: len(operands)], *changed.values()]
    result = "{" + ", ".join(made) + "}" if len(made) > 1 else made[0]
    parameters, body = [], [_TEST_OF_BYTE_ORDER]
    for number, group in enumerate(groups):
        if len(group) == 1:
            parameters.append(f"{group[0]} %a{number}")
        else:
            parts = [f"{each} %a{number}.{place}" for place, each in enumerate(group)]
            parameters += parts
            body.append(f"%a{number} = select {', '.join(parts)}")
    given = [f"{each} {_in_lanes(body, each, f'%a{number}')}" for number, each in enumerate(types)]
    call = f'asm sideeffect "{text}", "{",".join(constraints)}"({", ".join(given)})'
    # LLVM counts it as one instruction, and would unroll the loops around it.
    attribute = " noduplicate" if len(lines) > _LONGEST_COPIED else ""
    body.append(f"%all = call {result} {call}{attribute}")
    for number, name in enumerate(outputs):
        value = "%all"
        if len(made) > 1:
            value = f"%v{number}"
            body.append(f"{value} = extractvalue {result} %all, {len(operands) + number}")
        value = _in_lanes(body, changed[name], value)
        body.append(f"store {changed[name]} {value}, ptr %r{number}, align 1")
        parameters.append(f"ptr %r{number}")
    return "\n".join([f"({', '.join(parameters)}) nounwind {{", *body, "ret i32 0", "}"])


def _in_lanes(body: list[str], llvm_type: str, value: str) -> str:
    """Undoes what LLVM does to a vector on big-endian ARM, where it passes each as 16 bytes."""
    if not llvm_type.startswith("<"):
        return value
    width = 16 // int(llvm_type[1:].split()[0])
    order = ", ".join(f"i32 {byte ^ (width - 1)}" for byte in range(16))
    body += [
        f"{value}.bytes = bitcast {llvm_type} {value} to <16 x i8>",
        f"{value}.swapped = shufflevector <16 x i8> {value}.bytes, <16 x i8> poison,"
        f" <16 x i32> <{order}>",
        f"{value}.big = bitcast <16 x i8> {value}.swapped to {llvm_type}",
        f"{value}.lanes = select i1 %is_big, {llvm_type} {value}.big, {llvm_type} {value}",
    ]
    return f"{value}.lanes"


def _element(dtype: str) -> str:
    return dtype.partition("x")[0]


def _lanes(dtype: str) -> int:
    return int(dtype.partition("x")[2] or 1)


def _llvm_type(dtype: str) -> str:
    if not re.fullmatch(r"(u?int|float)\d+(x\d+)?", dtype):
        return "i1" if dtype == "bool" else "ptr"
    element = np.dtype(_element(dtype))
    floats = {2: "half", 4: "float", 8: "double"}
    scalar = floats[element.itemsize] if element.kind == "f" else f"i{8 * element.itemsize}"
    return scalar if _lanes(dtype) == 1 else f"<{_lanes(dtype)} x {scalar}>"
