"""The integer steps of an audio front end, which `frontend/signal/steps.py` describes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.kernels import signal
from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.signal import formulas


def _routine(
    context: Context, node: Node, name: str, body: Callable[..., Any], *tables: Array
) -> Value:
    operands = [*node.operands, *map(Constant, tables)]
    result = node.attributes["shape"], graphs.dtype_name(node.attributes["to"])
    return context.emit.routine(name, body, operands, [result])[0]


def _elementwise(formula: Callable[..., formulas.Integer], context: Context, node: Node) -> Value:
    settled = partial(formula, **formulas.settings_among(node.attributes))

    def body(*buffers: Any) -> Any:
        return signal.elementwise(settled, buffers[:-2], *buffers[-2:])

    table = np.array(node.attributes.get("table", [0]), np.int16)
    return _routine(context, node, formula.__name__, body, table)


def _headroom(context: Context, node: Node) -> Value:
    body = partial(signal.headroom, bool(node.attributes["is_operator"]))
    return _routine(context, node, "headroom", body)


def _fft(context: Context, node: Node) -> Value:
    plan = formulas.FftPlan(node.attributes["shape"][1] - 2)
    return _routine(context, node, "fixed_fft", partial(signal.fft, plan), signal.fft_table(plan))


def _filter_bank(context: Context, node: Node) -> Value:
    table = signal.filter_table(onnx.numpy_helper.to_array(node.attributes["weights"]))
    return _routine(context, node, "filter_bank", signal.filter_bank, table)


def _noise(context: Context, node: Node) -> Value:
    body = partial(signal.noise, formulas.settings_among(node.attributes))
    return _routine(context, node, "estimate_noise", body)


OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {
    **{kind: partial(_elementwise, formula) for kind, formula in formulas.ELEMENTWISE.items()},
    formulas.HEADROOM: _headroom,
    formulas.FFT: _fft,
    formulas.FILTER_BANK: _filter_bank,
    formulas.NOISE: _noise,
}
