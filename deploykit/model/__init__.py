"""ONNX models, their inputs and weights, and the independent reference."""
