"""A model that deploykit compiled for this board. It needs only NumPy and Python 3.7."""

from . import interpreter
from . import interpreter as lite
from ._model import Model
from ._onnxruntime import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from .interpreter import Interpreter, OpResolverType, load_delegate

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "Interpreter",
    "Model",
    "OpResolverType",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "interpreter",
    "lite",
    "load_delegate",
    "set_default_logger_severity",
]
