"""Compiles other programs to test a suspicion: a probe of the float ABI, and passes left out."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from deploykit.compiler.driver import attempt
from deploykit.compiler.failures import CompilerError
from deploykit.compiler.optimisations import suspects
from deploykit.data.tensors import Tensors
from deploykit.errors import InputError
from deploykit.frontend.preparation import Model, prepare_model
from deploykit.package.recompiling import job_of
from deploykit.support import progress
from deploykit.support.bisection import culprits
from deploykit.workflows.bundles.compilation import scratch_program
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.judging.verdict import check_case, failed_pairs
from deploykit.workflows.shared.cases import Case

_ABI_PROBE = """
    <ir_version: 8, opset_import: ["": 18]>
    probe (float[3] x) => (float[3] inline, float[3] called) { inline = Mul(x, x) called = Atan(x) }
"""


def has_wrong_float_abi(setup: Setup) -> bool:
    """If so, arithmetic in a kernel is right, and what passes through libm is not."""
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        (path := Path(scratch, "probe.onnx")).write_bytes(
            onnx.parser.parse_model(_ABI_PROBE).SerializeToString()
        )
        x = np.array([0.25, 1.5, -3], np.float32)
        found = _outputs(setup, prepare_model(path, {}), {"x": x}, frozenset(), True)
    return np.allclose(found["inline"], x * x) and not np.allclose(found["called"], np.arctan(x))


def workaround(
    setup: Setup, on_device: bool, whole: tuple[Model, Case], small: tuple[Model, Case] | None
) -> str | None:
    """Flags with which the whole model passes. The search runs on `small` if that fails too."""
    already = frozenset(setup.bundle.manifest.options.disabled_passes)

    def passes(subject: tuple[Model, Case], names: Iterable[str]) -> bool:
        model, case = subject
        try:
            outputs = _outputs(setup, model, case.inputs, already.union(names), on_device)
        except (InputError, CompilerError):
            return False
        precisions = setup.bundle.manifest.precisions
        return not failed_pairs(check_case(case, outputs, {}, setup.tolerance, precisions))

    with progress.step("Looking for a pass that changes the result"):
        subject = small if small and not passes(small, ()) else whole
        if subject is whole and passes(whole, ()):
            return None
        found = culprits(suspects(already), lambda names: passes(subject, names))
        if not found or not (subject is whole or passes(whole, found)):
            return None
    return " ".join(f"--disable-pass {name}" for name in found)


def _outputs(
    setup: Setup, model: Model, inputs: Tensors, disabled: frozenset[str], on_device: bool
) -> Tensors:
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        library, plan = Path(scratch, "model.so"), Path(scratch, "plan")
        is_static = on_device and setup.bundle.static_library is not None
        job = replace(
            job_of(setup.bundle),
            graph=model.graph,
            disabled=disabled,
            state={},
            library=library if on_device and not is_static else None,
            plan=plan if is_static else None,
            twin=None if on_device else library,
            params=Path(scratch, "model.params"),
            weights=model.weights,
        )
        attempt(job)
        loaded = (setup.device if on_device else setup.host).load(scratch_program(job))
        outputs = loaded.run(inputs)
        loaded.release()
        return outputs
