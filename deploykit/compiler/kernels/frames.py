"""Converts, resizes and normalises a frame in one pass, with two of its rows at hand at a time.

A row that is needed is first resized across, into a line of 16-bit numbers for each colour. Each
row of the image is then a blend of two lines. Only the pixels that have a weight are converted.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.tir import code as vectors
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, convert, filled, index, load, splat
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.compiler.tir.temporaries import without_lets
from deploykit.data.tensors import Array
from deploykit.frontend import frame_reading
from deploykit.frontend.frame_reading import Component, FrameReading

_LANES = 8
_BAND_ROWS = 16
"""Of the image, for one task."""
_LONGEST_STRIDE = 4
"""In pixels. Beyond it, to load whole vectors costs more than to pick out their bytes."""
_WHOLE = 1 << frame_reading.WEIGHT_BITS

_Sample = tuple[Component, int]
"""A component, at the first or the second of the two columns that are blended."""


class FrameReader:
    def __init__(self, reading: FrameReading, table: Array, has_vectors: bool) -> None:
        self._reading, self._table = reading, table
        self._rows, self._columns = reading.taps(0), reading.taps(1)
        self._width = reading.picture_size[1]
        self._lanes = _LANES if has_vectors and self._width >= _LANES else 1
        self._taps = 2 if self._columns.weights[1].any() else 1
        self._samples = list(
            dict.fromkeys(
                self._shared(component, tap)
                for tap in range(self._taps)
                for component in reading.components
            )
        )
        self._stride = self._regular_stride()
        # Most tables only add a number, if they do anything.
        offsets = np.unique(table.astype(np.float64) - np.arange(256))
        is_shift = len(offsets) == 1 and table.dtype.name in ("uint8", "int8", "float32")
        self._offset = int(offsets[0]) if is_shift and offsets[0].is_integer() else None

    @property
    def tables(self) -> list[Array]:
        """What `write` takes between the frame and the image."""
        rows, columns = (np.vstack(taps).T.astype(np.int16) for taps in (self._rows, self._columns))
        return [rows.ravel(), columns.T.ravel(), self._table.ravel()]

    def write(self, *buffers: Buffer) -> loops.Stmt:
        self._frame, self._row_taps, self._column_taps, self._entries, self._image = buffers
        height, width = self._reading.image_size
        bands = dims.ceil_div(height, _BAND_ROWS)
        work = height * width * len(self._table)
        return without_lets(loops.tasks([bands], work, lambda task: self._band(index(task[0]))))

    def _shared(self, component: Component, tap: int) -> _Sample:
        """Two neighbouring pixels may have the same chroma all along a row."""
        first, second = map(component.columns, self._columns.pixels)
        return component, 0 if np.array_equal(first, second) else tap

    def _regular_stride(self) -> int | None:
        """How many of the frame's pixels each of the image's takes, if all blocks are alike."""
        stride, rest = divmod(self._reading.window_size[1], self._width)
        start = self._reading.window_start[1]
        splits_chroma = self._reading.is_yuv and (start % 2 or stride * self._width % 2)
        return None if rest or splits_chroma or stride > _LONGEST_STRIDE else stride

    def _band(self, band: Expr) -> loops.Stmt:
        reading, code = self._reading, Code()
        self._code = code
        self._lines = code.array(2 * len(reading.components) * self._width, "int16")
        held = code.array(2, "int32")
        for slot in (0, 1):
            code.store(held, slot, index(-1))
        (height, width), (top, left) = reading.image_size, reading.picture_start
        with code.loop(vectors.smaller(_BAND_ROWS, height - band * _BAND_ROWS)) as step:
            y = code.let(index(band * _BAND_ROWS + step))
            line = code.let(y - top)
            with code.when(tirx.all(line >= 0, line < reading.picture_size[0])):
                with code.loop(2) as tap:
                    row = code.let(convert(load(self._row_taps, line * 4 + tap), "int32"))
                    # The two rows are neighbours, or the same.
                    with code.when(tirx.NE(load(held, row & 1), row)):
                        code.store(held, row & 1, row)
                        self._resize_across(row)
                self._blend_down(line, y * width + left)
                self._fill(y * width, left)
                self._fill(y * width + left + self._width, width - left - self._width)
            with code.otherwise():
                self._fill(y * width, width)
        return code.finish()

    @contextmanager
    def _blocks(self) -> Iterator[Expr]:
        """Yields where each vector of a line starts. The last overlaps the one before."""
        with self._code.loop(dims.ceil_div(self._width, self._lanes)) as block:
            x = index(block * self._lanes)
            is_whole = self._width % self._lanes == 0
            yield x if is_whole else self._code.let(tirx.min(x, self._width - self._lanes))

    def _line(self, row: Expr) -> Expr:
        return self._code.let((row & 1) * (len(self._reading.components) * self._width))

    def _resize_across(self, row: Expr) -> None:
        code, components = self._code, self._reading.components
        starts = {c: code.let(c.plane + (row >> c.row_shift) * c.row_bytes) for c in components}
        line, read = self._line(row), self._reader(starts)
        with self._blocks() as x:
            samples = {sample: code.let(read(sample, x)) for sample in self._samples}
            taps = [
                self._colours([samples[self._shared(each, tap)] for each in components])
                for tap in range(self._taps)
            ]
            for number, pixels in enumerate(zip(*taps, strict=True)):
                code.store(self._lines, line + number * self._width + x, self._weighed(pixels, x))

    def _reader(self, starts: dict[Component, Expr]) -> Callable[[_Sample, Expr], Expr]:
        """Gives what loads a sample of a row's block, as bytes."""
        code, lanes, stride = self._code, self._lanes, self._stride
        first = self._reading.window_start[1]

        def one(sample: _Sample, x: Expr) -> Expr:
            component, tap = sample
            if stride:
                pixel = index(x) * stride + int(self._columns.pixels[tap, 0])
            else:
                pixel = convert(load(self._column_taps, tap * self._width + x), "int32")
            return load(self._frame, starts[component] + component.columns(pixel))

        def by_shuffle(sample: _Sample, x: Expr) -> Expr:
            assert stride
            component, tap = sample
            block = component._replace(offset=0)
            start = starts[component] + block.columns(index(x) * stride + first)
            whole = load(self._frame, start, int(block.columns(np.array(stride * lanes))))
            places = component.columns(self._columns.pixels[tap, :lanes] - first)
            return vectors.shuffle([whole], places.tolist())

        if lanes == 1:
            return one
        if stride:
            return by_shuffle
        picked = code.array(len(self._samples) * self._width, "uint8")
        with code.loop(self._width) as x:
            values = [code.let(one(sample, x)) for sample in self._samples]
            for number, value in enumerate(values):
                code.store(picked, number * self._width + x, value)
        return lambda sample, x: load(picked, self._samples.index(sample) * self._width + x, lanes)

    @property
    def _short(self) -> str:
        """For numbers that fit 16 bits. Only a vector gains by that."""
        return "int16" if self._lanes > 1 else "int32"

    def _colours(self, samples: Sequence[Expr]) -> list[Expr]:
        """Red, green and blue, or grey alone."""
        if not self._reading.is_yuv:
            return [convert(sample, self._short) for sample in samples]
        let, (y, *others) = self._code.let, samples
        black = filled(frame_reading.LUMA_BLACK, y)
        luma = let(_times(convert(tirx.max(y, black) - black, "int32"), frame_reading.LUMA_GAIN))
        colours = []
        for gains in frame_reading.CHROMA_GAINS:
            pairs = zip(others, gains, strict=True)
            terms = [_times(convert(each, "int32"), gain) for each, gain in pairs if gain]
            bias = (1 << frame_reading.YUV_BITS - 1) - frame_reading.CHROMA_ZERO * sum(gains)
            chroma = let(sum(terms, filled(bias, luma)))
            high = convert(_shifted(luma + chroma, 16), self._short)
            level = _shifted(high, frame_reading.YUV_BITS - 16)
            colours.append(let(tirx.min(tirx.max(level, filled(0, level)), filled(255, level))))
        return colours

    def _weighed(self, pixels: Sequence[Expr], x: Expr) -> Expr:
        """The weighted sum, less its four lowest bits."""
        weights = self._columns.weights[: self._taps]
        if (weights == _WHOLE // self._taps).all():
            total = _times(sum(pixels[1:], pixels[0]), _WHOLE // self._taps // 16)
            return convert(total, "int16")
        first, second = (
            convert(pixel, "int32")
            * convert(load(self._column_taps, (2 + tap) * self._width + x, self._lanes), "int32")
            for tap, pixel in enumerate(pixels)
        )
        return convert(_shifted(first + second, 4), "int16")

    def _blend_down(self, line: Expr, start: Expr) -> None:
        code, lanes, count = self._code, self._lanes, len(self._table)
        taps = [convert(load(self._row_taps, line * 4 + k), "int32") for k in range(4)]
        starts, weights = list(map(self._line, taps[:2])), list(map(code.let, taps[2:]))
        first = code.let(index(start * count))
        is_looked_up = self._offset is None
        levels = code.array(self._width * count, "uint8") if is_looked_up and lanes > 1 else None

        def blended(place: Expr) -> Expr:
            terms = [
                convert(load(self._lines, start + place, lanes), "int32") * splat(weight, lanes)
                for start, weight in zip(starts, weights, strict=True)
            ]
            upper, lower = (convert(_shifted(term, 16), self._short) for term in terms)
            return code.let(_shifted(upper + lower + filled(2, upper), 2))

        with self._blocks() as x:
            colours = range(len(self._reading.components))
            channels = self._channels([blended(number * self._width + x) for number in colours])
            if levels is not None:
                code.store(levels, x * count, _interleaved([convert(c, "uint8") for c in channels]))
            elif is_looked_up:
                self._look_up(channels, first + x * count)
            elif lanes > 1:
                made = [self._shifted_by_table(each) for each in channels]
                code.store(self._image, first + x * count, _interleaved(made))
            else:
                for number, each in enumerate(channels):
                    code.store(
                        self._image, first + x * count + number, self._shifted_by_table(each)
                    )
        if levels is not None:
            with code.loop(self._width) as x:
                self._look_up(
                    [load(levels, x * count + k) for k in range(count)], first + x * count
                )

    def _channels(self, colours: Sequence[Expr]) -> list[Expr]:
        if (order := self._reading.colour_order) is not None:
            return [colours[number] for number in order]
        pairs = zip(colours, frame_reading.GREY_WEIGHTS, strict=True)
        terms = [_times(convert(colour, "int32"), weight) for colour, weight in pairs]
        half = filled(1 << frame_reading.GREY_BITS - 1, terms[0])
        return [_shifted(sum(terms, half), frame_reading.GREY_BITS)]

    def _shifted_by_table(self, level: Expr) -> Expr:
        assert self._offset is not None
        dtype = self._table.dtype.name
        level = convert(level, "int32") if dtype == "float32" else level
        return convert(level + filled(self._offset, level), dtype)

    def _look_up(self, levels: Sequence[Expr], place: Expr) -> None:
        found = [
            self._code.let(load(self._entries, 256 * number + convert(level, "int32")))
            for number, level in enumerate(levels)
        ]
        for number, value in enumerate(found):
            self._code.store(self._image, place + number, value)

    def _fill(self, start: Expr, pixels: int) -> None:
        if not pixels:
            return
        code, count = self._code, len(self._table)
        entries = self._table[:, self._reading.fill]
        values = [tirx.const(entry.item(), self._table.dtype.name) for entry in entries]
        first = code.let(index(start * count))
        if (entries == entries[0]).all():
            values, pixels = values[:1], pixels * count
        with code.loop(pixels) as x:
            for number, value in enumerate(values):
                code.store(self._image, first + x * len(values) + number, value)


def _times(value: Expr, number: int) -> Any:
    return value * filled(number, value)


def _shifted(value: Expr, bits: int) -> Expr:
    return tirx.shift_right(value, filled(bits, value))


def _interleaved(channels: Sequence[Expr]) -> Expr:
    lanes, count = vectors.lanes_of(channels[0]), len(channels)
    return vectors.shuffle(channels, (k % count * lanes + k // count for k in range(count * lanes)))
