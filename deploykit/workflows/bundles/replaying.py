"""Runs the cases and the stream that a bundle has recorded, and refuses it if one is wrong."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from deploykit.data.tensors import Tensors
from deploykit.device.rpc.client import RemoteError
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.session import LoadedModel
from deploykit.device.twin import starting_twin
from deploykit.errors import InputError, ToolError
from deploykit.frontend.analysis import has_quantized_values
from deploykit.frontend.preparation import Graph
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.kept_libraries import with_static_library
from deploykit.support import progress
from deploykit.workflows.judging.choices import ChoiceJudge
from deploykit.workflows.judging.comparison import Tolerance
from deploykit.workflows.judging.verdict import check_case, judge, without_swamped
from deploykit.workflows.results.verify import OutputCheck
from deploykit.workflows.shared.cases import Case, input_rules
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.suites.recording import recorded_suite
from deploykit.workflows.suites.stream_recording import recorded_stream


def replay_recorded_cases(
    bundle: Bundle, request: DeviceRequest, tolerance: Tolerance | None
) -> None:
    """What cannot be checked is refused too."""
    tolerance = tolerance or Tolerance()
    refuse_unscaled_state(bundle)
    manifest, cases = bundle.manifest, recorded_suite(bundle).cases
    origin = f"{bundle.path}: another release of deploykit built it"
    if not manifest.reference:
        cases = _answered_by_twin(bundle, cases, request.timeout)
    if not cases:
        raise InputError(f"{origin}, and it records no outputs to check it by", bundle.upgrade_hint)
    runnable = with_static_library(_with_room_for(cases, bundle)) if request.aot else bundle
    checks: list[OutputCheck] = []
    choices = ChoiceJudge.of(bundle, None, tolerance)
    try:
        with reached(manifest.profile, request) as device, device.open() as session:
            model = session.load(program_of(runnable))
            with progress.step(f"Checking {bundle.path.name}, which another release built"):
                for case, outputs in _outputs(model, bundle, cases):
                    checks += _checks(bundle, choices, case, outputs, tolerance)
    except RemoteError as error:
        message = f"{origin}, and it fails on its own recorded case: {error.message}"
        raise InputError(message, error.hint or bundle.upgrade_hint) from error
    except ToolError as error:
        elsewhere = f"Or check it once on a board: deploykit verify {bundle.quoted_path}"
        raise ToolError(
            f"{origin}, so it must first be checked. {error.message}",
            f"{error.hint or ''}\n{elsewhere}{' --aot' if request.aot else ''} --device D".strip(),
        ) from error
    if fault := _fault_in(checks):
        raise InputError(f"{origin}, and {fault}", bundle.upgrade_hint)


def fault_in_case(bundle: Bundle, case: Case, outputs: Tensors) -> str | None:
    """What is wrong with the outputs that a recorded case gave, however it was run."""
    choices = ChoiceJudge.of(bundle, None, Tolerance())
    return _fault_in(_checks(bundle, choices, case, outputs, Tolerance()))


def _checks(
    bundle: Bundle, choices: ChoiceJudge, case: Case, outputs: Tensors, tolerance: Tolerance
) -> list[OutputCheck]:
    precisions = bundle.manifest.precisions
    case = without_swamped(case, tolerance, precisions)
    chosen = choices.rule(case, outputs, {}).checks
    return [*chosen, *check_case(case, choices.others(outputs), {}, tolerance, precisions)]


def refuse_unscaled_state(bundle: Bundle) -> None:
    """Version 0.1.0 ignored a state's scale and zero point, in the stream that it recorded too."""
    manifest = bundle.manifest
    paired = [spec for spec in manifest.inputs if spec.name in manifest.options.state]
    narrow = [spec for spec in paired if spec.dtype in ("int8", "uint8", "int16", "uint16")]
    if manifest.source_digest or not narrow:
        return
    if not bundle.has_host_part or has_quantized_values(Graph(bundle.read_onnx(folder.GRAPH))):
        raise InputError(
            f"{bundle.path}: another release of deploykit built it, which carried the state "
            f"'{narrow[0].name}' without regard to its scale and zero point",
            bundle.upgrade_hint,
        )


def _outputs(
    model: LoadedModel, bundle: Bundle, cases: Sequence[Case]
) -> Iterator[tuple[Case, Tensors]]:
    for case in cases:
        yield case, model.run(case.inputs)
    rules = input_rules(bundle.manifest)
    for number, step in enumerate(recorded_stream(bundle)):
        yield step, model.step(step.inputs if number else rules.afresh(step.inputs))


def _fault_in(checks: Sequence[OutputCheck]) -> str | None:
    for check in checks:
        for found in check.comparisons:
            if not found.passed:
                how = found.problem or f"{found.mismatched:,} of {found.compared:,} values differ"
                return f"it computes '{check.output.name}' wrongly on case '{check.case}': {how}"
    fault, _ = judge(checks, None)
    return "it records no numbers to check it by" if fault else None


def _answered_by_twin(bundle: Bundle, cases: Sequence[Case], timeout: float) -> list[Case]:
    """This release's own code stands in for the reference. Empty if it cannot."""
    # Imported here, so that a bundle with recorded outputs does not wait for TVM.
    from deploykit.workflows.bundles.twins import compile_twin

    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        if not (twin := compile_twin(bundle, Path(scratch))):
            return []
        with starting_twin(timeout) as open_twin:
            model = open_twin().load(twin.program)
            try:
                return [replace(case, reference=model.run(case.inputs)) for case in cases]
            except RemoteError:
                return []


def _with_room_for(cases: Sequence[Case], bundle: Bundle) -> Bundle:
    """The bounds of --max-shape, raised where the recorded inputs are larger."""
    manifest, sizes = bundle.manifest, dict(bundle.manifest.max_sizes)
    for case in cases:
        for spec in manifest.inputs:
            for dim, size in zip(spec.shape, case.inputs[spec.name].shape, strict=True):
                if isinstance(dim, str) and dim in sizes:
                    sizes[dim] = max(sizes[dim], size)
    if sizes == manifest.max_sizes:
        return bundle
    bounds = manifest.options.max_shapes
    inner = {name: shape for name, shape in bounds.items() if name not in manifest.input_names}
    options = manifest.options.model_copy(update={"max_shapes": inner})
    update = {"max_sizes": sizes, "options": options}
    return replace(bundle, manifest=manifest.model_copy(update=update))
