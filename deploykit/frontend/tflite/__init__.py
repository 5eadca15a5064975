"""Reads TFLite files, translates them to ONNX, and runs them in LiteRT as the reference."""
