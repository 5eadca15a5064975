"""Says when a figure was measured on generated inputs, though the model's work depends on them."""

from collections.abc import Sequence

from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle

_MOST_CAUSES = 3


def dependence_of_recorded_case(bundle: Bundle) -> tuple[str, ...]:
    """What its values decide of the work, if it was generated. Empty if the user gave it."""
    if bundle.manifest.data_dependence is not None or not bundle.has_host_part:
        return bundle.manifest.data_dependence or ()
    # Imported here, so that a bundle whose manifest says it does not wait for ONNX.
    from deploykit.frontend.data_dependence import DataDependence
    from deploykit.frontend.preparation import Graph
    from deploykit.workflows.suites.recording import recorded_suite

    causes = tuple(DataDependence(Graph(bundle.read_onnx(folder.GRAPH))).causes)
    if causes and folder.CASES in bundle.manifest.files and not recorded_suite(bundle).generated:
        return ()
    return causes


def asking_for_inputs(causes: Sequence[str], option: str = "--inputs") -> list[str]:
    """One sentence for a report, if there are any causes."""
    if not causes:
        return []
    named = ", ".join(causes[:_MOST_CAUSES])
    if rest := causes[_MOST_CAUSES:]:
        named += f", and {len(rest):,} more"
    return [
        "The inputs were generated, and the model's work depends on the data, so the figures may "
        f"be far too low. The data decides {named}. Give real inputs with {option}."
    ]
