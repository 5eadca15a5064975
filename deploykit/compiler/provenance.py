"""Remembers which ONNX nodes each kernel computes. TVM keeps no such record.

The importer ends each node's bindings with a specially named one, a mark. Names survive
legalisation but not fusion, so in between the marks are moved into the calls' spans, which do.
"""

from collections.abc import Iterator, Sequence

import tvm
from tvm import relax

_MARK = "mark_"


def mark_name(index: int) -> str:
    return f"{_MARK}{index}_"


def marks_to_spans(module: tvm.IRModule) -> tvm.IRModule:
    main, source, blocks, mark = module["main"], tvm.ir.SourceName(_MARK), [], None
    for block in reversed(main.body.blocks):
        bindings = []
        for binding in reversed(block.bindings):
            if binding.var.name.startswith(_MARK):
                mark = int(binding.var.name.split("_")[1])
            call = binding.value
            if isinstance(binding, relax.VarBinding) and _is_kernel_call(call) and mark is not None:
                span = tvm.ir.Span(source, mark, mark, 0, 0)
                call = relax.Call(call.op, call.args, call.attrs, call.ty_args, span, call.ty)
                binding = relax.VarBinding(binding.var, call)
            bindings.append(binding)
        blocks.append(type(block)(bindings[::-1]))
    body = relax.SeqExpr(blocks[::-1], main.body.body)
    module = module.clone()
    module["main"] = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    return relax.transform.Normalize()(module)


def kernel_calls(
    module: tvm.IRModule, marks: Sequence[Sequence[str]]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each kernel that main calls and its nodes, once operators are grouped but not yet merged."""
    for call in _calls(module["main"]):
        grouped = isinstance(call.op, tvm.ir.GlobalVar)
        members = _calls(module[call.op]) if grouped else [call]
        nodes = [name for member in members if member.span for name in marks[member.span.line]]
        yield (call.op if grouped else call.args[0]).name_hint, tuple(dict.fromkeys(nodes))


def _calls(function: relax.Function) -> list[relax.Call]:
    values = [binding.value for block in function.body.blocks for binding in block.bindings]
    calls = [value for value in values if isinstance(value, relax.Call)]
    return [c for c in calls if isinstance(c.op, tvm.ir.GlobalVar) or _is_kernel_call(c)]


def _is_kernel_call(value: relax.Expr) -> bool:
    return isinstance(value, relax.Call) and value.op.same_as(tvm.ir.Op.get("relax.call_tir"))
