"""DFT and STFT: by an FFT or, where that is no faster, as a matmul with a constant basis."""

from typing import Any

import numpy as np

from deploykit.compiler.building.backend import WHOLE
from deploykit.compiler.building.context import (
    Context,
    Converter,
    NeedsFixedShape,
    Node,
    normalised_axis,
    reshaped,
)
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Computed, Constant, Value, from_dims
from deploykit.compiler.kernels.fft import Fft, radices_of
from deploykit.compiler.tir import dims
from deploykit.data.tensors import Array
from deploykit.errors import Unsupported

MAX_LENGTH = 2**20
# The longest matmuls: in place of an FFT, of Bluestein's two, and of an FFT on one thread of a GPU.
_SHORT, _SHORT_PRIME, _SHORT_ON_GPU = 16, 64, 2048


def _transformed(
    context: Context, value: Value, length: int, onesided: bool, inverse: bool
) -> Value:
    """From [..., samples, 1 or 2] to [..., frequencies, 2], or back to a real signal."""
    *outer, samples, parts = value.shape
    if not dims.is_static(samples, parts, length):
        raise NeedsFixedShape("the size of its signal is symbolic")
    if not 1 <= length <= MAX_LENGTH:
        raise Unsupported(f"its length must be from 1 to {MAX_LENGTH:,}")
    if parts not in (1, 2):
        raise Unsupported("the last axis of its signal must have a size of 1 or 2")
    signals = _viewed(Tensor(context, value), dims.product(outer), samples, parts)
    half = length // 2 + 1
    if _is_short(context, length, value.dtype):
        result = _by_matmul(signals, length, onesided, inverse)
    elif onesided and length % 2 == 0 and radices_of(length) and (inverse or parts == 1):
        fitted = _fitted(signals, half, 2) if inverse else _fitted(signals, length, 1)
        result = _fft(fitted, length // 2, is_real=True, is_inverse=inverse)
    elif onesided and inverse:
        spectra = _fitted(signals, half, 2) * _constant(signals, _shares(half, length)[:, None])
        result = _complex_fft(spectra, length, is_inverse=True).cut(2, 0, 1)
    else:
        result = _fitted(_complex_fft(signals, length, inverse), half if onesided else length, 2)
    ends = (length, 1) if onesided and inverse else (half if onesided else length, 2)
    return _viewed(result, *outer, *ends).value


def _is_short(context: Context, length: int, dtype: str) -> bool:
    if context.backend.panel_width(dtype, 1, length, {}) == WHOLE:
        return length <= _SHORT_ON_GPU
    return length <= (_SHORT if radices_of(length) else _SHORT_PRIME)


def _by_matmul(signals: Tensor, length: int, onesided: bool, inverse: bool) -> Tensor:
    if signals.shape[1] > length:
        signals = signals.cut(1, 0, length)
    rows, samples, parts = signals.shape
    count = length // 2 + 1 if onesided and not inverse else length
    turns = np.outer(np.arange(samples), np.arange(count)) % length / length
    basis = np.exp((2j if inverse else -2j) * np.pi * turns) / (length if inverse else 1)
    by_part = np.stack([basis, 1j * basis][:parts], 1)
    # Exact zeros where a quarter turn should give them.
    matrix = np.stack([by_part.real, by_part.imag], -1).round(15)
    if onesided and inverse:
        matrix = matrix[..., :1] * _shares(samples, length)[:, None, None, None]
    weights = _constant(signals, matrix.reshape(samples * parts, -1))
    return signals.reshape(rows, samples * parts).apply("MatMul", weights)


def _shares(count: int, length: int) -> Array:
    """Each frequency but the first and the middle one stands for its mirror image too."""
    doubled = 2 * np.arange(count) - length
    shares = np.where(doubled < 0, 2, doubled == 0)
    shares[0] = 1
    return shares


def _complex_fft(signals: Tensor, length: int, is_inverse: bool) -> Tensor:
    signals = _fitted(signals, length, 2)
    if radices_of(length):
        return _fft(signals, length, is_real=False, is_inverse=is_inverse)
    # Bluestein's algorithm: a convolution with a chirp, which can have any greater length.
    padded = 2 ** (2 * length - 2).bit_length()
    half_turns = np.arange(length, dtype=np.int64) ** 2 % (2 * length) / length
    chirp = np.exp((1j if is_inverse else -1j) * np.pi * half_turns)
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectra = _complex_fft(_times(signals, chirp), padded, is_inverse=False)
    sums = _complex_fft(_times(spectra, np.fft.fft(taps)), padded, is_inverse=True)
    return _times(sums.cut(1, 0, length), chirp / length if is_inverse else chirp)


def _fft(signals: Tensor, points: int, is_real: bool, is_inverse: bool) -> Tensor:
    """Gives [rows, pairs, 2]."""
    context, dtype, (rows, samples, parts) = signals.context, signals.dtype, signals.shape
    fft = Fft(points, is_real, is_inverse, context.backend.routine_lanes(dtype))
    operands = [_viewed(signals, rows, samples * parts).value, Constant(fft.table(dtype))]
    (result,) = context.emit.routine("fft", fft.write, operands, [([rows, fft.result_size], dtype)])
    return _viewed(signals.like(result), rows, fft.result_size // 2, 2)


def _fitted(signals: Tensor, samples: int, parts: int) -> Tensor:
    """Cut, or padded with zeros."""
    if signals.shape[1] > samples:
        signals = signals.cut(1, 0, samples)
    missing = [samples - signals.shape[1], parts - signals.shape[2]]
    return signals.apply("Pad", from_dims([0, 0, 0, 0, *missing])) if any(missing) else signals


def _times(signals: Tensor, factors: Array) -> Tensor:
    """Each sample, times its complex factor."""
    by_real, by_imag = (np.stack([f.real, f.imag], -1) for f in (factors, 1j * factors))
    real, imag = signals.cut(2, 0, 1), signals.cut(2, 1, 2)
    return real * _constant(signals, by_real) + imag * _constant(signals, by_imag)


def _viewed(tensor: Tensor, *shape: dims.Dim) -> Tensor:
    """A reshape that is never a copy. Fused into a kernel, it would have that work on pairs."""
    if isinstance(tensor.value, Computed) and not dims.is_value(dims.product(shape), 0):
        return tensor.like(tensor.context.emit.view(tensor.value, shape))
    return tensor.reshape(*shape)


def _constant(like: Tensor, array: Array) -> Constant:
    return Constant(array.astype(like.dtype))


def _dft(context: Context, node: Node) -> Value:
    rank, options = len(node[0].shape), node.attributes
    axis = normalised_axis(node.integer(2, -2), rank)
    perm = [*(a for a in range(rank - 1) if a != axis), axis, rank - 1]
    onesided, inverse = bool(options.get("onesided")), bool(options.get("inverse"))
    samples = node[0].shape[axis]
    (length,) = node.integers(1) or [2 * (samples - 1) if onesided and inverse else samples]
    result = _transformed(
        context, context.apply("Transpose", node[0], perm=perm), length, onesided, inverse
    )
    return context.apply("Transpose", result, perm=np.argsort(perm).tolist())


def _stft(context: Context, node: Node) -> Value:
    signal, window, apply = node[0], node.optional(2), context.apply
    if len(signal.shape) not in (2, 3):
        raise Unsupported("its signal must have 2 or 3 dimensions")
    # PyTorch leaves out the last axis of a real signal, and ONNX Runtime allows that.
    batch, size, parts = (*signal.shape, 1) if len(signal.shape) == 2 else signal.shape
    step = node.integer(1)
    (length,) = node.integers(3) or (window.shape if window else [size])
    if dims.is_static(step) and step < 1:
        raise Unsupported("its step must be positive")
    last = dims.plain(size - length + 1)
    starts = apply("Range", *map(from_dims, (0, last, step)))
    if not dims.is_static(length, parts):
        raise NeedsFixedShape("the size of its signal is symbolic")
    width = length * parts

    def framed(samples: View, count: dims.Dim, spacing: dims.Dim) -> Any:
        shape = samples.shape[0], count, width
        return define(shape, lambda row, frame, i: samples(row, frame * spacing + i), "frames")

    flat = _viewed(Tensor(context, signal), batch, dims.product([size, parts])).value
    frames = context.emit.kernel("frames", framed, flat, starts.shape[0], step * parts)
    if window:
        by_part = apply("Expand", reshaped(context, window, [-1, 1]), from_dims([length, parts]))
        frames = apply("Mul", frames, reshaped(context, by_part, [width]))
    frames = _viewed(Tensor(context, frames), *frames.shape[:2], length, parts).value
    return _transformed(context, frames, length, bool(node.attributes.get("onesided", 1)), False)


FLOAT32_CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
