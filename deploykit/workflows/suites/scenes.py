"""Cases in which a pipeline's detector finds something."""

from contextlib import suppress

import onnx

from deploykit.data.tensors import Array
from deploykit.frontend.pipeline.decoders.detection import CANDIDATE_BOXES, CANDIDATE_SCORES
from deploykit.frontend.runner import ReferenceFailure
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.candidates import CandidateReference
from deploykit.reference.coverage.scenes import frames_with_detections
from deploykit.workflows.shared.cases import Case

# What the search may cost, in multiplications.
_BUDGET = 10**11
_MOST_RUNS = 400
_LEAST_RUNS = 12


def scene_cases(model: onnx.ModelProto, manifest: Manifest, seed: Case, work: int) -> list[Case]:
    """Any other inputs are the `seed`'s. `work` is the multiplications in one run."""
    decoded = manifest.steps.of_kind("boxes")
    assert decoded
    ((name, spec),) = manifest.steps.frames.items()
    reference = CandidateReference(model)

    def detect(frame: Array) -> tuple[Array, Array]:
        found = reference.run({**seed.inputs, name: frame})
        return found[CANDIDATE_BOXES], found[CANDIDATE_SCORES].max(1)

    runs = min(max(_BUDGET // max(work, 1), _LEAST_RUNS), _MOST_RUNS)
    with suppress(ReferenceFailure):
        frames = frames_with_detections(spec, detect, decoded.min_score or 0, runs)
        return [Case(title, {**seed.inputs, name: frame}) for title, frame in frames.items()]
    return []
