"""A model that deploykit compiled for this board. It needs only NumPy and Python 3.7."""

from . import _litert as interpreter
from ._litert import Interpreter
from ._model import Model
from ._onnxruntime import InferenceSession, SessionOptions

__all__ = ["InferenceSession", "Interpreter", "Model", "SessionOptions", "interpreter"]
