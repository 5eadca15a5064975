"""From a prepared ONNX graph to machine code."""
