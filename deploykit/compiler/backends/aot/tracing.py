"""Follows a Relax function, and writes down the steps that the VM would take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from deploykit.compiler.backends.aot import control
from deploykit.compiler.backends.aot.bounds import Bounds
from deploykit.compiler.backends.aot.plan import (
    Block,
    Call,
    KernelUse,
    Operand,
    Plan,
    ReadSize,
    Size,
)
from deploykit.compiler.backends.aot.recording import Recorder
from deploykit.compiler.backends.aot.sizes import Range
from deploykit.compiler.backends.aot.stages import Kernel, KernelStage, is_buffer
from deploykit.compiler.building import closures
from deploykit.compiler.program import LoweredProgram
from deploykit.compiler.relax_passes import bindings_of, is_call_of, straight_functions
from deploykit.compiler.tir import dims
from deploykit.data.tensors import Array
from deploykit.errors import InputError


@dataclass(frozen=True)
class _Vector:
    """Sizes that are still in a tensor."""

    operand: Operand


class Tracer(Recorder):
    def __init__(
        self, program: LoweredProgram, kernels: Mapping[str, Kernel], bounds: Bounds, plan: Plan
    ) -> None:
        super().__init__(bounds, plan.steps)
        self._module, self._kernels, self._plan = program.module, kernels, plan
        self._known: dict[relax.Var, Any] = {}
        self._constants: dict[tuple[str, bytes], int] = {}
        self._origins = _origins_by_binding(program)
        self._function: relax.Function | None = None

    def run(self, function: relax.Function, arguments: Sequence[Any]) -> Any:
        """Gives operands, in the tuples that the function returns."""
        outer, self._function = self._function, function
        for var, argument in zip(function.params, arguments, strict=True):
            self._known[var] = self._matched(argument, var.ty)
        for binding in bindings_of(function):
            value = self._value(binding.value, binding.var)
            is_cast = isinstance(binding, relax.MatchCast)
            self._known[binding.var] = self._matched(value, binding.ty) if is_cast else value
        self._function = outer
        return self._value(function.body.body)

    def _value(self, expr: Any, var: relax.Var | None = None) -> Any:
        if isinstance(expr, tvm.ir.Var) and expr in self._known:
            return self._known[expr]
        if isinstance(expr, relax.Tuple):
            return list(map(self._value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return self._shape(expr.values)
        if isinstance(expr, tvm.ir.GenericConst):
            return self._constant(expr.value.numpy())
        if isinstance(expr.ty, tvm.ir.PrimType):
            return self.sizes.evaluate(expr, self.symbols, signed=True)
        if is_call_of(expr, "relax.reshape"):
            return self._view(self._value(expr.args[0]), self._shape(expr.ty.shape.values))
        if is_call_of(expr, "relax.call_tir"):
            return self._call(expr, var)
        if is_call_of(expr, "relax.make_closure"):
            name, captured = expr.args[0].name_hint, self._value(expr.args[1])
            function = self._module[name]
            return control.Closure(
                name,
                trace=lambda *given: self.run(function, [*given, *captured]),
                fails=bool(function.attrs.get(closures.FAILS)),
            )
        if is_call_of(expr, "relax.call_pure_packed"):
            return self._built_in(
                expr.args[0].global_symbol, [*map(self._value, expr.args[1:])], var
            )
        raise InputError(f"what follows {self.subject} needs the VM")

    def _built_in(self, name: str, arguments: list[Any], var: relax.Var | None) -> Any:
        if name == closures.BRANCH:
            return control.branch(self, *arguments)
        if name == closures.REPEAT:
            step, _, progress = arguments
            return control.repeat(self, step, progress, _shapes_after(self._function, var))
        if name == "vm.builtin.reshape":
            return self._view(*arguments)
        if name == "vm.builtin.tensor_to_shape":
            return _Vector(*arguments)
        if name == "vm.builtin.copy":
            return arguments[0]
        raise InputError(f"what follows {self.subject} needs {name} of TVM's runtime")

    def _shape(self, values: Sequence[dims.Dim]) -> tuple[Size, ...]:
        return tuple(self.sizes.evaluate(dim, self.symbols) for dim in values)

    def _view(self, source: Operand, shape: tuple[Size, ...]) -> Operand:
        self.sizes.require_same_count(source.shape, shape)
        return replace(source, shape=shape)

    def _constant(self, array: Array) -> Operand:
        key = array.dtype.name, array.tobytes()
        index = self._constants.setdefault(key, len(self._constants))
        if index == len(self._plan.constants):
            self._plan.constants.append(array)
        return Operand(Block("constant", array.nbytes, index), array.dtype.name, array.shape)

    def _matched(self, value: Any, kind: Any) -> Any:
        """Defines the new symbols in the type, and has the run check its other sizes."""
        if isinstance(value, _Vector):
            return tuple(self._read(value.operand, *item) for item in enumerate(kind.values))
        if isinstance(kind, relax.ShapeType) and kind.values is not None:
            return self._unified([*zip(kind.values, value, strict=True)], self.symbols)
        if isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr):
            pairs = [*zip(kind.shape.values, value.shape, strict=True)]
            return replace(value, shape=self._unified(pairs, self.symbols))
        return value

    def _read(self, vector: Operand, position: int, symbol: tvm.ir.Var) -> Size:
        name = str(symbol.name)
        most = self.bounds.of_symbol(symbol, self.sizes, self.symbols)
        most = max(0, min(most, self.loop_counts.get(name, most)))
        self.symbols[symbol] = variable = self.sizes.new(Range(0, most, frozenset([name])))
        self.emit(ReadSize(variable, vector, position, int(min(most, dims.LARGEST_DIM))))
        return variable

    def _unified(
        self, pairs: Sequence[tuple[dims.Dim, Size]], symbols: dict[tvm.ir.Var, Size]
    ) -> tuple[Size, ...]:
        for dim, size in pairs:
            if isinstance(dim, tvm.ir.Var):
                symbols.setdefault(dim, size)
        wanted = tuple(self.sizes.evaluate(dim, symbols) for dim, _ in pairs)
        for expected, (_, size) in zip(wanted, pairs, strict=True):
            self.sizes.require_equal(size, expected)
        return wanted

    def _call(self, expr: relax.Call, var: relax.Var | None) -> Operand | list[Operand]:
        name = expr.args[0].name_hint
        kernel, given = self._kernels[name], self._value(expr.args[1])
        self.nodes, values = self._origins.get(var, ((), []))
        kinds = expr.ty.fields if isinstance(expr.ty, relax.TupleType) else [expr.ty]
        labels = values if len(values) == len(kinds) else [""] * len(kinds)
        made = [
            self.fresh(self._shape(kind.shape.values), str(kind.dtype.dtype), label)
            for kind, label in zip(kinds, labels, strict=True)
        ]
        use = KernelUse(name, self.nodes, (*given, *made), len(made), kernel.checks)
        bound = dict(zip(kernel.function.params, use.arguments, strict=True))
        symbols = {key: value for key, value in bound.items() if not isinstance(value, Operand)}
        operands = {key: value for key, value in bound.items() if isinstance(value, Operand)}
        pairs = [pair for b, o in operands.items() for pair in zip(b.shape, o.shape, strict=True)]
        self._unified(pairs, symbols)
        for number, stage in enumerate(kernel.stages):
            self._call_stage(
                use, number, number == len(kernel.stages) - 1, stage, symbols, operands
            )
        return made if isinstance(expr.ty, relax.TupleType) else made[0]

    def _call_stage(
        self,
        use: KernelUse,
        number: int,
        is_last: bool,
        stage: KernelStage,
        symbols: Mapping[tvm.ir.Var, Size],
        operands: dict[tvm.ir.Var, Operand],
    ) -> None:
        """`operands` gains the stage's scratch, which later stages may read."""
        label = f"scratch of {self.subject}"
        private = Block("workspace", 0, made_by=label)
        for position, buffer in enumerate(stage.buffers, -len(stage.buffers)):
            if buffer in operands and position < -stage.private:
                continue
            shape = tuple(self.sizes.evaluate(dim, symbols) for dim in buffer.shape)
            operands[buffer] = scratch = self.fresh(shape, str(buffer.dtype), label)
            if position >= -stage.private:
                operands[buffer] = replace(scratch, block=private, offset=private.size)
                private.size += self._plan.aligned(scratch.block.size)
        parameters = stage.parameters
        positions = {var: position for position, var in enumerate(parameters)}
        arguments: list[Operand | Size] = []
        for var in parameters:
            argument = operands[var] if is_buffer(var) else symbols[var]
            is_wide = any(map(var.same_as, stage.needs_alignment))
            if is_wide and isinstance(argument, Operand) and argument.block.is_callers:
                argument = self.copied(argument)
            arguments.append(argument)
        self.emit(
            Call(
                use,
                number,
                is_last,
                arguments,
                tasks=None if stage.tasks is None else self.sizes.evaluate(stage.tasks, symbols),
                private=stage.private,
                may_overwrite=[(positions[a], positions[b]) for a, b in stage.may_overwrite],
                needs_alignment=frozenset(positions[var] for var in stage.needs_alignment),
            )
        )


def _origins_by_binding(program: LoweredProgram) -> dict[Any, tuple[tuple[str, ...], list[str]]]:
    """For each call of a kernel, its ONNX nodes, and the ONNX value that each result is."""
    calls = [
        binding.var
        for name in straight_functions(program.module)
        for binding in bindings_of(program.module[name])
        if is_call_of(binding.value, "relax.call_tir")
    ]
    return {
        var: (kernel.nodes, [held.spec.name if held else "" for held in origin.results])
        for var, (kernel, origin) in zip(calls, program.description.running, strict=True)
    }


def _shapes_after(function: relax.Function, loop: relax.Var | None) -> dict[int, list[dims.Dim]]:
    """The shapes that the function goes on to give that loop's states, by their positions."""
    paths: dict[Any, tuple[int, ...]] = {loop: ()}
    shapes = {}
    for binding in bindings_of(function):
        value = binding.value
        if isinstance(value, relax.TupleGetItem) and value.tuple_value in paths:
            paths[binding.var] = (*paths[value.tuple_value], value.index)
        elif isinstance(value, tvm.ir.Var) and value in paths:
            paths[binding.var] = path = paths[value]
            kind = binding.ty if isinstance(binding, relax.MatchCast) else None
            if isinstance(kind, relax.TensorType) and kind.shape is not None and path[:1] == (1,):
                shapes[path[1]] = list(kind.shape.values)
    return shapes
