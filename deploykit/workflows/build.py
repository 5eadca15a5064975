"""The build verb."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.errors import InputError
from deploykit.profile.lookup import load_profile
from deploykit.runtime.agent import build_agent
from deploykit.support.files import PathLike
from deploykit.workflows.results import BuildResult, Tensor

if TYPE_CHECKING:
    from deploykit.workflows.cases import Inputs


def build(
    model: PathLike | None = None,
    *,
    profile: PathLike,
    output: PathLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: "Inputs | None" = None,
) -> BuildResult:
    """Cross-builds the profile's agent and, given an ONNX model, a bundle at `output`.

    `shapes` fixes symbolic dimensions. `inputs` become the recorded case in place of seeded ones.
    """
    target = load_profile(profile)
    if model is None:
        if output is not None or shapes or inputs is not None:
            raise InputError("-o, --shape and --inputs need a model to build")
        return BuildResult(target.name, build_agent(target))

    # Imported here, so that building the agent alone does not wait for ONNX and TVM.
    from deploykit.bundle.folder import check_replaceable
    from deploykit.workflows.compilation import compile_model

    bundle = Path(f"{Path(model).stem}-{target.name}" if output is None else output)
    check_replaceable(bundle)
    compiled = compile_model(Path(model), target, shapes or {}, inputs, bundle)
    manifest = compiled.bundle.manifest
    return BuildResult(
        profile=target.name,
        agent=build_agent(target),
        bundle=bundle.absolute(),
        inputs=tuple(Tensor(s.name, s.dtype, s.shape) for s in manifest.inputs),
        outputs=tuple(Tensor(s.name, s.dtype, s.shape) for s in manifest.outputs),
        reference=manifest.reference,
        notes=tuple(compiled.notes),
    )
