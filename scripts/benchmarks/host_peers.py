"""The peers that run on this machine. Each is given its inputs once, and returns a call that runs.

That call converts nothing to or from Python, which would be most of a small model's time.
"""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

from deploykit.data.tensors import Tensors
from deploykit.reference.onnx_runtimes import import_onnx_runtime

Run = Callable[[], object]


def onnx_runtime(model: Path, inputs: Tensors, threads: int) -> Run:
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    return functools.partial(session.run_with_iobinding, binding)


def litert(model: Path, inputs: Tensors, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=threads)
    indices = [given["index"] for given in interpreter.get_input_details()]
    for index, array in zip(indices, inputs.values(), strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(indices, inputs.values(), strict=True):
        interpreter.set_tensor(index, array)
    return interpreter.invoke


def open_vino(model: Path, inputs: Tensors, threads: int) -> Run:
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({index: list(array.shape) for index, array in enumerate(inputs.values())})
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(network, "CPU", options).create_infer_request()
    for index, array in enumerate(inputs.values()):
        request.set_input_tensor(index, openvino.Tensor(array.copy()))
    return functools.partial(request.infer, share_outputs=True)


def peers_for(model: Path) -> dict[str, Callable[[Path, Tensors, int], Run]]:
    """Those that read its format. OpenVINO reads both, if it is installed."""
    found = {"LiteRT": litert} if model.suffix == ".tflite" else {"ONNX Runtime": onnx_runtime}
    if importlib.util.find_spec("openvino"):
        found["OpenVINO"] = open_vino
    return found
