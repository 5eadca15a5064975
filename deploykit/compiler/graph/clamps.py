"""The pass that drops a Clip's lower bound where a ReLU follows, as one often does in TFLite."""

import onnx_ir as ir

from deploykit.compiler.graph import editing


def drop_bounds_below_relus(model: ir.Model) -> None:
    for node in editing.nodes_of(model):
        clip = editing.private_maker_of(node) if node.op_type == "Relu" else None
        if clip is None or (clip.domain, clip.op_type) != ("", "Clip"):
            continue
        low = editing.array_of(editing.operand(clip, 1))
        if low is not None and low.size == 1 and low.item() < 0:
            # A new value, since diagnosis would compare the old one with the reference's.
            operands = [clip.inputs[0], None, editing.operand(clip, 2)]
            node.replace_input_with(0, editing.insert_before(node, "Clip", operands))
            editing.add_users_nodes(node, [clip])
            if editing.is_dead(clip):
                editing.remove(clip)
