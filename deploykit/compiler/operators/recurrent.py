"""RNN, GRU and LSTM: one matmul for the inputs of all steps, then a kernel that loops over them."""

from deploykit.compiler.building.backend import WHOLE
from deploykit.compiler.building.context import Context, Converter, NeedsFixedShape, Node, cast
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value
from deploykit.compiler.kernels.gemm import definition as gemm
from deploykit.compiler.kernels.gemm.instructions import instructions_for
from deploykit.compiler.kernels.gemm.parameters import TileParameters
from deploykit.compiler.kernels.gemm.tile_size import tile_sizes
from deploykit.compiler.kernels.recurrent.cell import GATES, Activation, Cell
from deploykit.compiler.kernels.recurrent.floats import WEIGHTS, FloatLayer
from deploykit.compiler.kernels.recurrent.layer import INITIAL_STATES
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.activations import ACTIVATIONS, parameters_of
from deploykit.errors import Unsupported

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(node: Node, kind: str, directions: int) -> list[Activation]:
    """Each takes the next alpha and the next beta, if it has such a parameter."""
    expected = _DEFAULTS[kind] * directions
    names = node.attributes.get("activations", expected)
    if len(names) < len(expected):
        raise Unsupported(f"it names {len(names)} activations, and needs {len(expected)}")
    known = {name.lower(): name for name in ACTIVATIONS}
    given = {
        name: list(node.attributes.get(f"activation_{name}", [])) for name in ("alpha", "beta")
    }
    functions = []
    for name in names:
        if name.lower() not in known:
            raise Unsupported(f"it has the unknown activation '{name}'")
        taken = parameters_of(ACTIVATIONS[known[name.lower()]])
        values = tuple((p, given[p].pop(0)) for p in taken if given.get(p))
        functions.append(Activation(known[name.lower()], values))
    return functions


def cells_of(node: Node, kind: str, size_axis: int) -> tuple[Cell, ...]:
    """One for each direction. The hidden size is that axis, 1 or 2, of the recurrent weights."""
    shape, options = node[2].shape, node.attributes
    if not dims.is_static(*shape):
        raise NeedsFixedShape("the sizes of its weights are symbolic")
    directions, size, width = shape[0], shape[size_axis], shape[3 - size_axis]
    if width != GATES[kind] * size:
        raise Unsupported(f"its recurrent weights have {width} rows, not {GATES[kind] * size}")
    activations, count = _activations(node, kind, directions), len(_DEFAULTS[kind])
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    if directions != 1 + (direction == "bidirectional"):
        raise Unsupported("its weights do not suit its direction")
    return tuple(
        Cell(
            kind,
            size,
            tuple(activations[way * count : (way + 1) * count]),
            is_backwards=way == 1 or direction == "reverse",
            clip=options.get("clip", 0),
            input_forget=bool(options.get("input_forget")),
            linear_before_reset=kind == "GRU" and bool(options.get("linear_before_reset")),
        )
        for way in range(directions)
    )


def optional_operands(
    context: Context, node: Node, cells: tuple[Cell, ...], batch: dims.Dim
) -> dict[str, Value]:
    """Those that the node has of its lengths, its initial states and its peepholes."""
    emit, directions, size = context.emit, len(cells), cells[0].size
    operands = {}
    if lengths := node.optional(4):
        operands["lengths"] = emit.assume_shape(cast(context, lengths, "int64"), (batch,))
    for index, name in enumerate(INITIAL_STATES, 5):
        if state := node.optional(index):
            if node.attributes.get("layout"):
                state = context.apply("Transpose", state, perm=[1, 0, 2])
            operands[name] = emit.assume_shape(state, (directions, batch, size))
    if peepholes := node.optional(7):
        operands["peepholes"] = emit.assume_shape(peepholes, (directions, 3 * size))
    return operands


def biases_of(context: Context, node: Node, cells: tuple[Cell, ...]) -> list[Tensor]:
    """The input's and the state's, each as [direction, column]. Empty if it has none."""
    if not (given := node.optional(3)):
        return []
    width = cells[0].width
    both = Tensor(context, context.emit.assume_shape(given, (len(cells), 2 * width)))
    return [both.cut(1, 0, width), both.cut(1, width, 2 * width)]


def _projected(context: Context, node: Node, cells: tuple[Cell, ...]) -> dict[str, Value]:
    """The inputs' share of every gate. It takes the state's bias too, unless a gate scales that."""
    data, weights = Tensor(context, node[0]), Tensor(context, node[1])
    if node.attributes.get("layout"):
        data = data.transpose(1, 0, 2)
    given = data @ weights.reshape(len(cells) * cells[0].width, -1).transpose(1, 0)
    if not (biases := biases_of(context, node, cells)):
        return {"given": given.value}
    if cells[0].linear_before_reset:
        return {"given": (given + biases[0].reshape(-1)).value, "bias": biases[1].value}
    return {"given": (given + (biases[0] + biases[1]).reshape(-1)).value}


def _tile_size(context: Context, dtype: str, rows: int, columns: int) -> tuple[int, int]:
    """`mr` and `nr`."""
    backend = context.backend
    nr = backend.panel_width(dtype, rows, columns, {})
    if nr == WHOLE:
        return 1, 1
    sizes = tile_sizes(backend.cpu, TileParameters.read({}), dtype)
    return sizes.choose_mr(nr // backend.cpu.lanes(dtype), rows), nr


def _recurrent(context: Context, node: Node) -> list[Value]:
    backend, dtype, cells = context.backend, node[0].dtype, cells_of(node, node.op_type, 2)
    operands = _projected(context, node, cells)
    batch = operands["given"].shape[1]
    operands |= optional_operands(context, node, cells, batch)
    advance_together = dims.is_static(batch) and "lengths" not in operands
    mr, nr = _tile_size(context, dtype, batch if advance_together else 1, cells[0].width)
    for name, columns in zip(WEIGHTS, cells[0].products, strict=False):
        part = Tensor(context, node[2]).cut(1, columns.start, columns.stop)
        by_column = part.reshape(-1, cells[0].size).transpose(1, 0)
        operands[name] = gemm.packed(context, by_column.value, nr, groups=len(cells))
    lanes = backend.routine_lanes(dtype)
    in_assembly = lanes > 1 and instructions_for(backend.cpu, dtype) is not None
    layer = FloatLayer(cells, tuple(operands), lanes, mr, in_assembly)
    results = layer.emit(context, operands)
    if not node.attributes.get("layout"):
        return results
    perms = [[2, 0, 1, 3], [1, 0, 2], [1, 0, 2]]
    return [context.apply("Transpose", v, perm=p) for v, p in zip(results, perms, strict=False)]


FLOAT32_CONVERTERS: dict[str, Converter] = dict.fromkeys(GATES, _recurrent)
