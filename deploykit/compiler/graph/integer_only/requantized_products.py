"""The pass that joins an integer product with its bias and its Requantize, as TFLite has them.

The node keeps the attributes of both. Its inputs are the two operands, the bias, the two zero
points, the multiplier, the shift, and any powers of two by which the sums are multiplied first.
A convolution's result has its channels last.
"""

import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.tunable_nodes import SITE
from deploykit.frontend.translated import SHIFTS_LEFT


def fuse_requantized_products(model: ir.Model) -> None:
    for node in editing.nodes_of(model, editing.DOMAIN):
        if node.op_type == "Requantize":
            _fuse(node)
    editing.remove_dead_nodes(model)


def _fuse(node: ir.Node) -> None:
    product, bias, factors = editing.private_maker_of(node), None, None
    if product and SHIFTS_LEFT in product.metadata_props:
        factors = product.inputs[1]
        product = editing.private_maker_of(product)
    if product and product.op_type == "Add":
        bias = product.inputs[1]
        product = editing.private_maker_of(product)
    wanted = "MatMulInteger"
    if product and product.op_type == "Transpose":
        perm = list(editing.attribute(product, "perm", ()))
        if perm != [0, *range(2, len(perm)), 1]:
            return
        product, wanted = editing.private_maker_of(product), "ConvInteger"
    if product is None or (product.domain, product.op_type) != ("", wanted):
        return
    zero_points = [editing.operand(product, index) for index in (2, 3)]
    inputs = [*product.inputs[:2], bias, *zero_points, *node.inputs[1:], factors]
    name = wanted.removesuffix("Integer")
    node.metadata_props[SITE] = f"{name} quantized"
    attributes = {**product.attributes, **node.attributes}
    editing.rewrite(node, f"Requantized{name}", inputs, attributes, editing.DOMAIN)
