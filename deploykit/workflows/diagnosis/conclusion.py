"""From a failed case to a diagnosis."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from deploykit.data.tensors import Tensors
from deploykit.frontend.preparation import Model, prepare_model
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.onnx_runtimes import Reference
from deploykit.support.cache import cache_path, content_key
from deploykit.workflows.diagnosis import causes, experiments
from deploykit.workflows.diagnosis.evidence import REPRODUCER, write_reproducer
from deploykit.workflows.diagnosis.judges import largest_share
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.diagnosis.survey import Site, Survey, survey
from deploykit.workflows.judging.verdict import DEVICE, HOST, REFERENCE, Outcome, failed_pairs
from deploykit.workflows.results.build import Kernel
from deploykit.workflows.results.verify import Diagnosis
from deploykit.workflows.shared.cases import Case

Side = Literal["device", "compiler", "model"]
# Leaving passes out may move a rounding error under the tolerance, but only by luck.
_NOT_OF_A_PASS = ("swapped bytes", "float ABI", "damaged data", "rounding")


def diagnose(setup: Setup, outcome: Outcome, dump: Path | None) -> Diagnosis:
    failed, case = failed_pairs(outcome.checks), outcome.case
    side: Side = "device" if (DEVICE, HOST) in failed else "compiler" if failed else "model"
    can_cut = setup.model is not None and bool(case.reference)
    # If the host alone agrees with the reference, it is the device's own numbers that matter.
    on_device = side == "device" or (HOST, REFERENCE) not in failed
    found = survey(setup, case.inputs, on_device, side == "compiler" and can_cut, dump)
    if side == "device" and not found.departure and (HOST, REFERENCE) in failed and can_cut:
        side, on_device, found = "compiler", False, survey(setup, case.inputs, False, True)
    site = found.departure
    if (found.non_finite and (side == "model" or (site and site.reads_nan))) or (
        not site and side == "compiler" and not can_cut and found.non_finite
    ):
        site = _origin_of_nan(found.non_finite)
    if not site and outcome.wrong_inside:
        site = _maker_of(setup, outcome.wrong_inside)
    cause, explanation = site.explained if site else _without_a_site(found, outcome, side, can_cut)
    if (
        side == "device"
        and cause in ("wrong kernel", "NaN", "overflow")
        and experiments.has_wrong_float_abi(setup)
    ):
        cause, explanation = (
            "float ABI",
            (
                "Floats are lost on their way to the device's libm: the model and the runtime "
                "pass them in different registers. Build both from one profile."
            ),
        )
    kernel = Kernel(site.kernel.name, site.kernel.nodes, site.kernel.schedule) if site else None
    diagnosis = Diagnosis(case.name, side, cause, explanation, kernel, layers=tuple(found.layers))
    small = None
    if site and site.piece:
        key = content_key(setup.bundle.manifest.files, case.name, site.kernel.nodes)
        folder = dump / REPRODUCER if dump else cache_path("reproducers", key, REPRODUCER)
        command = write_reproducer(setup, *site.piece, folder)
        diagnosis = replace(diagnosis, reproducer=folder, command=command)
        small = _as_subject(folder / "model.onnx", site.piece[1]) if can_cut else None
    if setup.model and can_cut and side != "model" and cause not in _NOT_OF_A_PASS:
        flags = experiments.workaround(setup, on_device, (setup.model, case), small)
        diagnosis = replace(diagnosis, workaround=flags)
    return diagnosis


def _maker_of(setup: Setup, value: str) -> Site | None:
    makers = {node.name for node in setup.graph.proto.graph.node if value in node.output}
    explanation = f"'{value}' is the first value that differs: its code or its weights are wrong."
    for kernel in setup.bundle.manifest.kernels:
        if makers.intersection(kernel.nodes):
            return Site(kernel, ("wrong kernel", explanation))
    return None


def _origin_of_nan(non_finite: Sequence[Site]) -> Site:
    """A NaN often comes of an earlier infinity, which is then the thing to mend."""
    *earlier, last = non_finite
    if not earlier or last.explained[0] != "NaN":
        return last
    text = f"{earlier[-1].explained[1]} It becomes NaN in {', '.join(last.kernel.nodes)}."
    return replace(earlier[-1], explained=("overflow", text))


def _without_a_site(found: Survey, outcome: Outcome, side: Side, can_cut: bool) -> causes.Explained:
    if side == "model":
        return "unknown", "No kernel makes a NaN."
    if side == "compiler" and not can_cut:
        return (
            "unknown",
            "No reference runs a bundle. Verify the model itself to find the kernel.",
        )
    expected = outcome.on_host if side == "device" else outcome.case.reference
    if any(causes.is_swap_of(array, expected[name]) for name, array in outcome.on_device.items()):
        return (
            "swapped bytes",
            "Every kernel is right, but the outputs come back with swapped bytes.",
        )
    if found.unjudged:
        return (
            "unknown",
            f"No kernel departs, but the reference cannot run {found.unjudged} on their own.",
        )
    if any(
        layer.error > 1e-6 and layer.error >= 0.1 * _observed(outcome, expected)
        for layer in found.layers
    ):
        worst = max(layer.own_error for layer in found.layers)
        return "rounding", (
            f"No kernel is off by more than {worst:.1g} of its largest magnitude. The model "
            "amplifies such rounding; if the errors above are acceptable, set --atol."
        )
    if _observed(outcome, expected) < 1e-4:
        return (
            "rounding",
            "Every kernel is right to its last digits. The tolerance is tighter than that.",
        )
    return (
        "unknown",
        "Every kernel was right in a second run. The fault comes and goes, or lies outside them.",
    )


def _observed(outcome: Outcome, expected: Tensors) -> float:
    return largest_share(
        list(outcome.on_device.values()), [expected[name] for name in outcome.on_device]
    )


def _as_subject(path: Path, inputs: Tensors) -> tuple[Model, Case] | None:
    model = prepare_model(path, {})
    try:
        return model, Case("piece", inputs, Reference(path, model.graph.output_names).run(inputs))
    except ReferenceFailure:
        return None
