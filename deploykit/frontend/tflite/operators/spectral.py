"""The Fourier transform, and the parts of its complex results."""

from deploykit.errors import Unsupported
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Complex, Translator


def _real_fft(call: Call) -> Complex:
    """Over the last two axes, which are first cut or padded to the lengths given."""
    x, (height, width) = call[0], call.integers(1)
    for axis, length in ((x.rank - 2, height), (x.rank - 1, width)):
        if x.fixed(axis) > length:
            x = x.cut(axis, 0, length)
    unpadded = [(0, 0)] * (x.rank - 2)
    x = x.pad([*unpadded, (0, height - x.fixed(-2)), (0, width - x.fixed(-1))])
    spectrum = x.unsqueeze(-1).apply("DFT", onesided=1)
    spectrum.dims = (*x.shape[:-1], width // 2 + 1, 2)
    if height > 1:
        dims = spectrum.dims
        spectrum = spectrum.apply("DFT", None, call.builder.constant(x.rank - 2, "int64"))
        spectrum.dims = dims
    return Complex(spectrum.take(0, -1), spectrum.take(1, -1))


def _complex(call: Call) -> Complex:
    if not isinstance(operand := call.operands[0], Complex):
        raise Unsupported("its input must be a complex64")
    return operand


def _magnitude(call: Call) -> Value:
    z = _complex(call)
    return (z.real * z.real + z.imaginary * z.imaginary).apply("Sqrt")


TRANSLATORS: dict[str, Translator] = {
    "COMPLEX_ABS": _magnitude,
    "IMAG": lambda call: _complex(call).imaginary,
    "REAL": lambda call: _complex(call).real,
    "RFFT2D": _real_fft,
}
