"""Decides whether a mutation can change an output, on inputs that verify knows nothing of."""

from contextlib import suppress

import numpy as np
import onnx
from helpers import open_session

from deploykit.data.tensors import Tensors, TensorSpec, is_float
from deploykit.errors import DeviceError
from deploykit.frontend import graphs
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.workflows.judging.comparison import Tolerance, compare, compare_within_noise
from deploykit.workflows.shared.programs import program_of

_TIMEOUT_SECONDS = 30


class Oracle:
    """Compares a mutant with the sound bundle on one device, so that only the mutation differs."""

    def __init__(self, bundle: Bundle, profile: str, count: int, seed: int) -> None:
        self._bundle, self._profile = bundle, profile
        random = np.random.default_rng([seed, 1_000_003])
        self._known = []
        with open_session(profile, timeout=_TIMEOUT_SECONDS) as session:
            model = session.load(program_of(bundle))
            for inputs in (_any_inputs(bundle, random) for _ in range(count)):
                with suppress(DeviceError):
                    outputs = model.run(inputs)
                    if all(np.isfinite(array.astype(float)).all() for array in outputs.values()):
                        self._known.append((inputs, outputs))
        assert self._known, "the model took none of the oracle's inputs"

    def changed_outputs(self, mutant: Bundle) -> set[str]:
        """Those that leave their tolerance, on the first inputs where any does."""
        try:
            with open_session(self._profile, timeout=_TIMEOUT_SECONDS) as session:
                model = session.load(program_of(mutant))
                for inputs, sound in self._known:
                    changed = set()
                    for name, array in model.run(inputs).items():
                        if not self._is_within_tolerance(name, array, sound[name]):
                            changed.add(name)
                    if changed:
                        return changed
        except DeviceError:
            return set(self._bundle.manifest.output_names)
        return set()

    def _is_within_tolerance(self, name: str, actual: np.ndarray, sound: np.ndarray) -> bool:
        """A quantized output's tolerance includes the rounding noise that its bundle records."""
        manifest, sides = self._bundle.manifest, ("mutant", "sound")
        limits = Tolerance().resolve(sound, manifest.precisions.get(name))
        if noise := manifest.rounding_noise.get(name):
            return compare_within_noise(sides, actual, sound, limits, noise).passed
        return compare(sides, actual, sound, *limits).passed


def _any_inputs(bundle: Bundle, random: np.random.Generator) -> Tensors:
    """Floats of any scale from 0.01 to 100, and integers that are often the graph's own."""
    integers = [0, 1]
    for graph in graphs.all_graphs(bundle.read_onnx(folder.GRAPH).graph):
        for array in map(onnx.numpy_helper.to_array, graph.initializer):
            if array.size == 1 and array.dtype.kind == "i":
                integers += [array.item() + offset for offset in (0, 0, 0, -1, 1)]
    sizes = {"batch": int(random.integers(1, 3)), "other": int(random.choice([32, 64]))}

    def values(spec: TensorSpec) -> np.ndarray:
        shape = [
            sizes["other" if axis else "batch"] if isinstance(dim, str) else dim
            for axis, dim in enumerate(spec.shape)
        ]
        if is_float(spec.dtype):
            centre = random.choice([0, 0, random.standard_normal()])
            return (random.standard_normal(shape) + centre) * 10 ** random.uniform(-2, 2)
        if spec.name in bundle.manifest.index_limits:
            return random.integers(0, bundle.manifest.index_limits[spec.name], shape)
        if spec.dtype == "bool" or "mask" in spec.name:
            return random.integers(0, 2, shape)
        return random.choice(integers, shape) if not shape else random.integers(0, 256, shape)

    return {s.name: np.asarray(values(s)).astype(s.dtype) for s in bundle.manifest.inputs}
