"""ReadFrame, which `frontend/frame_reading.py` describes."""

import onnx

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.kernels.frames import FrameReader
from deploykit.frontend.frame_reading import OPERATOR, TABLE, FrameReading


def _read_frame(context: Context, node: Node) -> Value:
    reading = FrameReading.of(node.attributes)
    table = onnx.numpy_helper.to_array(node.attributes[TABLE])
    reader = FrameReader(reading, table, has_vectors=context.backend.routine_lanes("float32") > 1)
    operands = [node[0], *map(Constant, reader.tables)]
    result = (1, *reading.image_size, len(table)), table.dtype.name
    (image,) = context.emit.routine("read_frame", reader.write, operands, [result])
    return context.apply("Transpose", image, perm=[0, 3, 1, 2]) if reading.channels_first else image


OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {OPERATOR: _read_frame}
