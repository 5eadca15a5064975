"""Tells a node that is refused from a fault of deploykit, and says what the user can do."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx

from deploykit.compiler.building.context import NeedsFixedShape, NeedsValue, Node, Retry
from deploykit.compiler.building.inference import infer_results
from deploykit.compiler.failures import compiler_fault
from deploykit.compiler.graph.editing import describe
from deploykit.errors import DeploykitError, InputError, Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.preparation import Graph
from deploykit.frontend.signature import shape_flags
from deploykit.frontend.traits import READS_ONLY_SHAPE, traits_of

# The operands whose values no converter can leave to the device, besides a reduction's axes.
_FIXED_OPERANDS = {
    "CumProd": (1,),
    "CumSum": (1,),
    "DFT": (1, 2),
    "Dropout": (2,),
    "Pad": (3,),
    "STFT": (1, 3),
}


class InvalidNode(InputError):
    """ONNX itself does not allow the node these inputs."""


@contextmanager
def explaining(node: Node, graph: Graph) -> Iterator[None]:
    """Names the node in whatever error its conversion raises."""
    try:
        yield
    except Unsupported as refusal:
        raise _refused(node, refusal, graph) from refusal
    except (DeploykitError, MemoryError, Retry):
        raise
    except Exception as error:
        if invalid := _why_invalid(node):
            raise _refused(node, invalid, graph) from error
        step = f"converting {describe(node.proto)}"
        raise compiler_fault(step, error, tuple(filter(None, node.proto.output))) from error


def _why_invalid(node: Node) -> Unsupported | None:
    """Converters take a valid node for granted, so they may stumble over one that is not."""
    if node.proto.domain or graphs.subgraphs(node.proto):
        return None
    try:
        infer_results(node, node.opset)
    except Unsupported as invalid:
        return invalid
    return None


def _refused(node: Node, refusal: Unsupported, graph: Graph) -> InputError:
    hint = refusal.hint
    if isinstance(refusal, NeedsValue):
        hint = _freezing_hint(node, graph)
    elif isinstance(refusal, NeedsFixedShape):
        hint = _shape_hint(graph)
    kind = InvalidNode if _why_invalid(node) else InputError
    return kind(f"cannot compile {describe(node.proto)}: {refusal.message}", hint)


def _freezing_hint(node: Node, graph: Graph) -> str | None:
    """Names the inputs behind this node's axes or the like, and behind any other node's too."""
    nodes = list(graphs.nested_nodes(graph.proto.graph.node))
    if not (own := _inputs_behind(nodes, graph, _rank_operands(node.proto) or node.proto.input)):
        return _shape_hint(graph)
    operands = [name for other in nodes for name in _rank_operands(other)]
    names = dict.fromkeys([*own, *_inputs_behind(nodes, graph, operands)])
    flags = " ".join(f"--const {shlex.quote(f'{name}=FILE.npy')}" for name in names)
    return f"If it never changes, freeze it: {flags}"


def _rank_operands(node: onnx.NodeProto) -> list[str]:
    is_reduction = traits_of(node.op_type).family == "reduction"
    positions = (1,) if is_reduction else _FIXED_OPERANDS.get(node.op_type, ())
    return [name for index, name in enumerate(node.input) if name and index in positions]


def _inputs_behind(nodes: list[onnx.NodeProto], graph: Graph, operands: Sequence[str]) -> list[str]:
    """The short ones whose values, and not only whose shapes, those operands depend on."""
    names = set(operands)
    for node in reversed(nodes):
        if node.op_type not in READS_ONLY_SHAPE and names.intersection(node.output):
            names.update(node.input)
    return [spec.name for spec in graph.inputs if spec.name in names and len(spec.shape) <= 1]


def _shape_hint(graph: Graph) -> str | None:
    """Names every input with a symbolic dimension, since a later node may need another of them."""
    free = [spec for spec in graph.inputs if any(isinstance(dim, str) for dim in spec.shape)]
    return f"Fix its sizes, with a number for each N: {shape_flags(free)}" if free else None
