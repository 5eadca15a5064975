"""The build verb."""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from deploykit.errors import InputError
from deploykit.profile.lookup import load_profile
from deploykit.runtime.agent import build_agent
from deploykit.support.files import PathLike
from deploykit.toolchain.selection import select_toolchain
from deploykit.workflows.options import CompileOptions, split_options
from deploykit.workflows.results import BuildResult, Tensor

if TYPE_CHECKING:
    from deploykit.workflows.cases import Inputs


def build(
    model: PathLike | None = None,
    *,
    profile: PathLike,
    output: PathLike | None = None,
    inputs: "Inputs | None" = None,
    **options: Unpack[CompileOptions],
) -> BuildResult:
    """Cross-builds the profile's agent and, given an ONNX model, a bundle at `output`.

    `inputs` become the recorded case in place of seeded ones.
    """
    target, given = load_profile(profile), split_options(options)[0]
    toolchain = select_toolchain(target)
    if model is None:
        if output is not None or given or inputs is not None:
            raise InputError("-o, --inputs and the options for compiling need a model to build")
        return BuildResult(target.name, toolchain.description, build_agent(toolchain))

    # Imported here, so that building the agent alone does not wait for ONNX and TVM.
    from deploykit.bundle.folder import check_replaceable
    from deploykit.workflows.compilation import compile_model

    bundle = Path(f"{Path(model).stem}-{target.name}" if output is None else output)
    check_replaceable(bundle)
    compiled = compile_model(Path(model), target, given, inputs, bundle)
    manifest = compiled.bundle.manifest
    return BuildResult(
        profile=target.name,
        toolchain=toolchain.description,
        agent=build_agent(toolchain),
        bundle=bundle.absolute(),
        inputs=tuple(Tensor(s.name, s.dtype, s.shape) for s in manifest.inputs),
        outputs=tuple(Tensor(s.name, s.dtype, s.shape) for s in manifest.outputs),
        reference=manifest.reference,
        notes=tuple(compiled.notes),
    )
