"""Chooses whether a layer goes by Winograd's method, and how, from an estimate of each way's time.

Transformed filters are eight times the size of their taps. So they are stored only if they are few
and are needed for several blocks of patches. Others are transformed as the kernel runs, a slice at
a time, which takes no flash and spares the memory's bus.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from deploykit.compiler.kernels.quantized.tiles.choice import ProductParameters
from deploykit.compiler.kernels.quantized.winograd.algorithms import ALGORITHMS, TAPS, Algorithm
from deploykit.compiler.kernels.quantized.winograd.products import Multiplier, Product
from deploykit.compiler.target import Cpu
from deploykit.data.tensors import Array

ROWS_AT_ONCE = 2
"""Of points, for which the kernel transforms filters together, since neighbours share terms."""

_MOST_STORED_BYTES = 2**19
# What stored filters take is charged as much as transforming them so many times.
_PRICE_OF_FLASH = 2.5
_DEPTHS = (32, 64, 128)
_MOST_TILES_PER_BLOCK = 16
_THREADS = 4
# How much the time on that many threads counts, beside the time on one.
_WEIGHT_OF_THREADS = 0.15
# Scratch stays small beside the layer's filters or its input, unless it is tiny anyway.
_SMALL_SCRATCH_BYTES = 10 * 1024
_SCRATCH_PER_TAP, _SCRATCH_PER_INPUT = 2.25, 0.75
# Of each byte that comes from the second-level cache, and from memory.
_CACHE_COST, _MEMORY_COST = 0.09, 0.25
# The estimates are rough, and the direct way needs less code and scratch.
_LEAST_GAIN = 1.12


@dataclass(frozen=True)
class Problem:
    """A layer's sizes, with likely ones for any that are free."""

    batch: int
    height: int
    width: int
    """Of the output."""
    channels: int
    columns: int
    stride: int
    largest_weight: int
    tap_dtype: str
    """What holds a weight less its zero point."""
    has_free_image: bool

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width


@dataclass(frozen=True)
class Plan:
    algorithm: Algorithm
    product: Product
    span: int
    """The channels that are transformed together: one chunk or a few."""
    slices: int
    """Of the channels, each as deep as the product."""
    tiles: int
    """In a block of patches."""
    tap_dtype: str
    stores_filters: bool
    shares_inputs: bool = False
    """Whether all patches are transformed first, so that threads can take a panel each."""

    @property
    def points(self) -> int:
        return self.algorithm.points**2

    @property
    def patches(self) -> int:
        """In a block."""
        return self.tiles * self.product.mr

    @property
    def depth(self) -> int:
        return self.slices * self.product.depth

    def portable(self) -> Self:
        product = replace(self.product, multiplier=self.product.multiplier.portable())
        return replace(self, product=product)

    def channel_order(self, channels: int) -> Array:
        """The channel at each place of the depth. Spans past the end move back, and repeat some."""
        starts = np.minimum(np.arange(0, self.depth, self.span), channels - self.span)
        return (starts[:, None] + np.arange(self.span)).ravel()


@functools.cache
def choose_plan(
    problem: Problem,
    multiplier: Multiplier,
    cpu: Cpu,
    parameters: ProductParameters,
    is_forced: bool,
) -> Plan | None:
    """None if the direct way is about as fast, or no algorithm is exact."""
    estimates = [
        _Estimate(problem, plan, cpu) for plan in candidates(problem, multiplier, cpu, parameters)
    ]
    most_scratch = _most_scratch(problem)
    fitting = [each for each in estimates if each.scratch_bytes <= most_scratch]
    if is_forced or parameters.mc:
        fitting = fitting or estimates
    best = min(fitting, key=lambda each: each.cost, default=None)
    if best is None or not (
        is_forced or best.cost * _LEAST_GAIN < _direct_cost(problem, multiplier)
    ):
        return None
    return best.plan


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _most_scratch(problem: Problem) -> float:
    taps = TAPS**2 * problem.channels * problem.columns
    inputs = problem.pixels * problem.stride**2 * problem.channels
    return max(_SMALL_SCRATCH_BYTES, _SCRATCH_PER_TAP * taps, _SCRATCH_PER_INPUT * inputs)


def _direct_cost(problem: Problem, multiplier: Multiplier) -> float:
    """With the copying of its inputs, and without requantizing, which both ways do."""
    values = problem.pixels * TAPS**2 * problem.channels
    products = values * problem.columns / (multiplier.arithmetic.lanes * multiplier.kr)
    copies = 2 * values / multiplier.chunk
    return products * multiplier.costs.direct + copies * multiplier.costs.operation


def _count_patches(problem: Problem, algorithm: Algorithm) -> int:
    down, across = (_ceil_div(size, algorithm.outputs) for size in (problem.height, problem.width))
    return int(problem.batch * down * across)


def candidates(
    problem: Problem, multiplier: Multiplier, cpu: Cpu, parameters: ProductParameters
) -> Iterator[Plan]:
    channels, chunk = problem.channels, multiplier.chunk
    if channels < chunk:
        return
    # A longer span has more instructions that do not wait for one another.
    has_registers = chunk < 8 or cpu.registers > 16
    span = 2 * chunk if has_registers and channels % (2 * chunk) == 0 else chunk
    slicings = sorted({_ceil_div(channels, depth) for depth in _DEPTHS})
    tiles_of_sums = _tiles(multiplier, parameters, problem.columns)
    for algorithm in ALGORITHMS:
        if algorithm.stride != problem.stride:
            continue
        if not algorithm.is_exact(channels, problem.largest_weight):
            continue
        patches = _count_patches(problem, algorithm)
        may_store = 2 * algorithm.points**2 * channels * problem.columns <= _MOST_STORED_BYTES
        for (mr, nr), slices in itertools.product(tiles_of_sums, slicings):
            depth = _ceil_div(channels, slices * span) * span
            product = Product(multiplier, mr, nr, depth, accumulates=slices > 1)
            all_tiles = _ceil_div(patches, mr)
            for tiles, stores in itertools.product(
                _block_sizes(all_tiles, parameters.mc // mr), (False, True)[: 1 + may_store]
            ):
                shares = all_tiles <= tiles * (_THREADS - 1) and not problem.has_free_image
                plan = Plan(algorithm, product, span, slices, tiles, problem.tap_dtype, stores)
                yield plan
                if shares:
                    yield replace(plan, shares_inputs=True)


def _tiles(
    multiplier: Multiplier, parameters: ProductParameters, columns: int
) -> list[tuple[int, int]]:
    """Rows and columns. Of what tuning asks for, the nearest that fit the registers."""
    lanes = multiplier.arithmetic.lanes
    too_narrow = sum(vectors * lanes < columns for vectors, _ in multiplier.shapes)
    shapes = multiplier.shapes[: too_narrow + 1]
    if parameters.nr_vectors:
        shapes = (min(shapes, key=lambda shape: abs(shape[0] - parameters.nr_vectors)),)
    return [
        (mr, vectors * lanes)
        for vectors, most in shapes
        for mr in ([min(parameters.mr, most)] if parameters.mr else range(1, most + 1))
    ]


def _block_sizes(tiles: int, wanted: int) -> list[int]:
    """In tiles, for blocks that are as equal as can be."""
    limits = [wanted] if wanted else range(1, _MOST_TILES_PER_BLOCK + 1)
    return sorted({_ceil_div(tiles, _ceil_div(tiles, most)) for most in limits})


class _Estimate:
    def __init__(self, problem: Problem, plan: Plan, cpu: Cpu) -> None:
        self.problem, self.plan, self.cpu = problem, plan, cpu
        self.multiplier = plan.product.multiplier
        self.tiles = _ceil_div(_count_patches(problem, plan.algorithm), plan.product.mr)
        self.blocks = _ceil_div(self.tiles, plan.tiles)
        self.panels = _ceil_div(problem.columns, plan.product.nr)
        self.input_bytes = 2 * plan.points * plan.patches * plan.depth
        self.sum_bytes = 4 * plan.points * plan.patches * plan.product.nr
        at_once = ROWS_AT_ONCE * plan.algorithm.points * plan.product.depth * plan.product.nr
        self.filter_bytes = 0 if plan.stores_filters else 2 * at_once

    @property
    def scratch_bytes(self) -> int:
        copies = self.blocks if self.plan.shares_inputs else 1
        return int(copies * self.input_bytes + self.sum_bytes + self.filter_bytes)

    @property
    def cost(self) -> float:
        plan = self.plan
        products = self.tiles * self.panels * plan.points * plan.slices * plan.product.cost
        total = products + self._transforms() + self._traffic()
        tasks = self.blocks * (self.panels if plan.shares_inputs else 1)
        idle = _ceil_div(tasks, _THREADS) * _THREADS / tasks - 1
        return float(total * (1 + _WEIGHT_OF_THREADS * idle))

    def _transforms(self) -> float:
        plan, algorithm, lanes = self.plan, self.plan.algorithm, self.multiplier.arithmetic.lanes
        n, m, patches = algorithm.points, algorithm.outputs, self.tiles * plan.product.mr
        columns, chunks = self.panels * plan.product.nr, plan.depth / self.multiplier.chunk
        input_terms, filter_terms, sum_terms = algorithm.terms
        of_inputs = 2 * n * (input_terms + 2 * n)
        of_sums = (n + m) * (sum_terms + 2 * n) + 2 * m * m
        of_filter = (n + TAPS) * (filter_terms - n) + 2 * n * n
        times = _PRICE_OF_FLASH if plan.stores_filters else self.blocks
        operations = patches * (chunks * of_inputs + columns / lanes * of_sums)
        operations += times * chunks * columns * of_filter
        return float(operations * self.multiplier.costs.operation)

    def _traffic(self) -> float:
        """Each panel reads a block's inputs, and each block all the filters."""
        plan = self.plan
        each = (
            2 * plan.points if plan.stores_filters else TAPS**2 * np.dtype(plan.tap_dtype).itemsize
        )
        weights = each * plan.depth * self.panels * plan.product.nr
        passing = self.panels * (self.input_bytes + 2 * plan.slices * self.sum_bytes) + weights
        if self.filter_bytes > self.cpu.l1_bytes // 2:
            passing += 4 * plan.points * plan.depth * self.panels * plan.product.nr
        from_memory = 0
        if self.scratch_bytes + weights > self.cpu.l2_bytes:
            from_memory += weights
        if self.scratch_bytes > 0.75 * self.cpu.l2_bytes:
            from_memory += self.panels * self.input_bytes
        return float(self.blocks * (passing * _CACHE_COST + from_memory * _MEMORY_COST))
