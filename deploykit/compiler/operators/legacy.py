"""Old forms of operators that TVM would read as the new ones."""

from dataclasses import replace

import numpy as np
import onnx

from deploykit.compiler.operators.context import Context, Converter, Node
from deploykit.compiler.operators.stock import convert_stock
from deploykit.compiler.values import Constant, Value


def _resize(context: Context, node: Node) -> list[Value]:
    if context.opset >= 11:
        return convert_stock(context, node)
    scales = node.optional(1) or Constant(np.array(node.attributes["scales"], np.float32))
    attributes = {
        "mode": node.attributes.get("mode", "nearest").replace("bilinear", "linear"),
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    proto = onnx.NodeProto(op_type="Resize", name=node.proto.name, output=node.proto.output)
    return convert_stock(
        context, replace(node, proto=proto, inputs=[node[0], None, scales], attributes=attributes)
    )


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
