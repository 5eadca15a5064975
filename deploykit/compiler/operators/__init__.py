"""Converters from ONNX operators, one module a family. TVM's own cover the rest."""
