"""From a float ONNX model and samples to one in QDQ form."""
