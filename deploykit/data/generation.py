"""Seeded inputs for a model whose user gave none."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from deploykit.data.tensors import Array, TensorSpec, is_float

CASE_COUNT = 2

# Sizes for symbolic dimensions, by case. The second is odd, so that kernels run their tails.
_BATCH_SIZES = (1, 2)
_SEQUENCE_SIZES = (16, 23)
_IMAGE_SIZES = (64, 96)
_FALLBACK_SIZES = (32, 224, 1024)


def candidate_inputs(
    specs: Sequence[TensorSpec],
    index_limits: Mapping[str, int],
    max_sizes: Mapping[str, int],
    case: int,
    likely_sizes: Sequence[Mapping[str, int]] = (),
) -> Iterator[dict[str, Array]]:
    """Sets of inputs for one case, best first.

    A graph does not declare that it takes a logarithm, or needs a size to be a multiple of 32. So
    the later sets are tamer, for when the reference fails or gives NaN on an earlier one.
    """
    choices = [_choose_sizes(specs, max_sizes, case, None)]
    for likely in likely_sizes[case : case + 1]:
        lowered = {dim: min(size, max_sizes.get(dim, size)) for dim, size in likely.items()}
        choices.append(lowered)
        if lowered != likely:
            # Lowering some may have broken a tie to the others, which the bounds should keep.
            choices.append({dim: max_sizes.get(dim, size) for dim, size in likely.items()})
    for size in _FALLBACK_SIZES:
        if size <= 224 or not any(len(spec.shape) >= 4 for spec in specs):
            choices.append(_choose_sizes(specs, max_sizes, case, size))
    for number, sizes in enumerate(choices):
        for tameness in range(3) if sizes not in choices[:number] else ():
            yield seeded_inputs(specs, sizes, index_limits, [case, tameness], tameness)


def usual_sizes(specs: Sequence[TensorSpec], max_sizes: Mapping[str, int]) -> list[dict[str, int]]:
    """For each case, those that are tried first. None if no size is symbolic."""
    by_case = (_choose_sizes(specs, max_sizes, case, None) for case in range(CASE_COUNT))
    return [sizes for sizes in by_case if sizes]


def seeded_inputs(
    specs: Sequence[TensorSpec],
    sizes: Mapping[str, int],
    index_limits: Mapping[str, int],
    seed: Sequence[int],
    tameness: int = 0,
) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    inputs = {}
    for spec in specs:
        shape = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in spec.shape)
        inputs[spec.name] = _values(spec, shape, index_limits.get(spec.name), tameness, random)
    return inputs


def is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower() and bool(spec.shape)


def _choose_sizes(
    specs: Sequence[TensorSpec], max_sizes: Mapping[str, int], case: int, fallback: int | None
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for spec in specs:
        inner = fallback or (_IMAGE_SIZES if len(spec.shape) == 4 else _SEQUENCE_SIZES)[case]
        batch = 1 if fallback else _BATCH_SIZES[case]
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, str):
                size = batch if axis == 0 and len(spec.shape) > 1 else inner
                sizes.setdefault(dim, min(size, max_sizes.get(dim, size)))
    return sizes


def _values(
    spec: TensorSpec,
    shape: tuple[int, ...],
    index_limit: int | None,
    tameness: int,
    random: np.random.Generator,
) -> Array:
    values: Array
    if index_limit is not None:
        values = random.integers(0, min(index_limit, np.iinfo(spec.dtype).max + 1), shape)
    elif is_mask(spec):
        # Like padded text: a run of ones and then zeros, never only zeros.
        lengths = random.integers((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
        values = np.arange(shape[-1]) < lengths
    elif is_float(spec.dtype) and tameness == 0:
        values = random.standard_normal(shape)
    elif is_float(spec.dtype):
        values = random.uniform(0.05, 0.95, shape) + (tameness - 1)
    elif spec.dtype == "bool":
        values = random.integers(0, 2, shape)
    else:
        # Zero is kept for last: it is the safest index, but no divisor.
        top = min(255, np.iinfo(spec.dtype).max) if spec.dtype.endswith("int8") else 9
        low, high = ((1, top), (1, 1), (0, 0))[tameness]
        values = random.integers(low, high + 1, shape)
        if spec.dtype == "int8" and tameness == 0:
            values = np.where(random.integers(0, 2, shape), values, -1 - values)
        elif spec.dtype == "int16" and tameness == 0:
            # Sound, or quantized values, of which the lowest few steps say nothing.
            values = np.where(values % 2, 1, -1) * random.integers(1, 2**15, shape)
    return np.asarray(values).astype(spec.dtype)
