"""TFLite Micro's Signal operators, whose options are a FlexBuffer."""

import math
from collections.abc import Sequence

import numpy as np

from deploykit.errors import Unsupported
from deploykit.frontend.signal import steps
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Handle, Translator

_LARGEST_FFT = 2**15
_LARGEST_SHARE = 2**29


def _option(call: Call, name: str, most: int, least: int = 0) -> int:
    from flatbuffers import flexbuffers

    try:
        number = int(flexbuffers.Loads(call.operator.options)[name])
    except Exception as error:  # The decoder has no errors of its own.
        raise Unsupported(f"its option '{name}' is damaged or missing") from error
    if not least <= number <= most:
        raise Unsupported(f"its option '{name}' is {number:,}, not from {least} to {most:,}")
    return number


def _rows(call: Call, index: int, dtype: str, width: int = 0) -> Value:
    """An operand as a matrix, which has one row unless the `width` is given."""
    x = call[index]
    if x.dtype != dtype:
        raise call.unsupported_types()
    size = math.prod(map(x.fixed, range(x.rank)))
    if not size or size % (width or size):
        raise Unsupported(f"its input {index} has {size:,} elements")
    return x.reshape(-1, width or size)


def _shaped(call: Call, *results: Value) -> Sequence[Value]:
    return [x.reshape(*t.shape) for x, t in zip(results, call.operator.outputs, strict=False)]


def _window(call: Call) -> Sequence[Value]:
    coefficients = _rows(call, 1, "int16")
    frames = _rows(call, 0, "int16", coefficients.fixed(1))
    return _shaped(call, steps.window(frames, coefficients, _option(call, "shift", 31)))


def _auto_scale(call: Call) -> Sequence[Value]:
    return _shaped(call, *steps.scale_up(_rows(call, 0, "int16"), is_operator=True))


def _rfft(call: Call) -> Sequence[Value]:
    frames = _rows(call, 0, "int16", call[0].fixed(-1))
    size = _option(call, "fft_length", _LARGEST_FFT, max(4, frames.fixed(1)))
    if size.bit_count() != 1:
        raise Unsupported(f"its length of {size:,} is no power of two")
    return _shaped(call, steps.spectrum(frames, size))


def _energy(call: Call) -> Sequence[Value]:
    bins = _rows(call, 0, "int16")
    count = bins.fixed(1) // 2
    end = _option(call, "end_index", count, 1)
    start = _option(call, "start_index", end - 1)
    before, after = (
        call.builder.constant(np.zeros((1, n)), "uint32") for n in (start, count - end)
    )
    parts = [each for each in (before, steps.energy(bins, start, end), after) if each.fixed(1)]
    return _shaped(call, call.builder.concat(parts, 1))


def _filter_bank(call: Call) -> Sequence[Value]:
    """Between two bands' peaks, a bin has a weight in the lower band and another in the upper."""
    energies = _rows(call, 0, "uint32")
    falling, rising, first_bins, first_weights, widths = (call.array(k) for k in range(1, 6))
    count = _option(call, "num_channels", min(map(len, (first_bins, first_weights, widths))) - 1, 1)
    weights = np.zeros((count + 2, energies.fixed(1)), np.int64)
    for band in range(count + 1):
        steps_along = np.arange(widths[band])
        bins, places = first_bins[band] + steps_along, first_weights[band] + steps_along
        try:
            weights[band, bins] += falling[places]
            weights[band + 1, bins] += rising[places]
        except IndexError as error:
            raise Unsupported(f"its band {band} reaches beyond its input or weights") from error
    if weights.min() < 0:
        raise Unsupported("it has a negative weight")
    return _shaped(call, steps.filter_bank(energies, weights[1:-1]))


def _square_root(call: Call) -> Sequence[Value]:
    return _shaped(call, steps.square_root(_rows(call, 0, "uint64"), _rows(call, 1, "int32")))


def _spectral_subtraction(call: Call) -> Sequence[Value]:
    def pair(name: str) -> tuple[int, int]:
        even, odd = (_option(call, each, _LARGEST_SHARE) for each in (name, f"alternate_{name}"))
        return even, odd

    bands = _rows(call, 0, "uint32")
    _option(call, "num_channels", bands.fixed(1), bands.fixed(1))
    reduction = steps.NoiseReduction(
        smoothing=pair("smoothing"),
        keeping=pair("one_minus_smoothing"),
        remaining=_option(call, "min_signal_remaining", _LARGEST_SHARE),
        smoothing_bits=_option(call, "smoothing_bits", 30),
        bits=_option(call, "spectral_subtraction_bits", 31),
        clamps=bool(_option(call, "clamping", 1)),
    )
    noise, state = Handle(f"{call.operator.name}/noise"), call.context.state
    if noise not in state:
        call.context.declare(noise, np.zeros((1, bands.fixed(1)), np.uint32))
    bands, state[noise] = reduction.apply(bands, state[noise])
    return _shaped(call, bands, state[noise])


def _pcan(call: Call) -> Sequence[Value]:
    bands, noise, table = _rows(call, 0, "uint32"), _rows(call, 1, "uint32"), call.integers(2)
    if len(table) < steps.GAIN_TABLE_SIZE or noise.shape != bands.shape:
        raise Unsupported(f"it needs {steps.GAIN_TABLE_SIZE} gains, and the noise of each band")
    return _shaped(call, steps.pcan(bands, noise, table, _option(call, "snr_shift", 31)))


def _log(call: Call) -> Sequence[Value]:
    bits, scale = (
        _option(call, "input_correction_bits", 30),
        _option(call, "output_scale", 2**31 - 1),
    )
    return _shaped(call, steps.logarithm(_rows(call, 0, "uint32"), bits, scale))


TRANSLATORS: dict[str, Translator] = {
    "SignalWindow": _window,
    "SignalFftAutoScale": _auto_scale,
    "SignalRfft": _rfft,
    "SignalEnergy": _energy,
    "SignalFilterBank": _filter_bank,
    "SignalFilterBankSquareRoot": _square_root,
    "SignalFilterBankSpectralSubtraction": _spectral_subtraction,
    "SignalPCAN": _pcan,
    "SignalFilterBankLog": _log,
}
