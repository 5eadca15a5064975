"""The build verb."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from deploykit.errors import InputError
from deploykit.frontend.foreign_files import refuse_foreign_file
from deploykit.profile.lookup import load_profile
from deploykit.runtime.agent import build_agent
from deploykit.support.files import PathLike
from deploykit.toolchain.selection import select_toolchain
from deploykit.workflows.options import CompileOptions, split_options
from deploykit.workflows.results.build import BuildResult, Kernel, Tensor

if TYPE_CHECKING:
    from deploykit.package.bundle.folder import Bundle
    from deploykit.workflows.shared.cases import Inputs


def build(
    model: PathLike | None = None,
    *,
    profile: PathLike | None = None,
    output: PathLike | None = None,
    inputs: "Inputs | None" = None,
    **options: Unpack[CompileOptions],
) -> BuildResult:
    """Compiles a model to a bundle at `output` or, given none, cross-builds the profile's agent.

    `inputs` become the recorded case in place of seeded ones. Given a bundle and `params`, it
    makes a bundle with the same code and those weights. If another release's code cannot be kept,
    and `params` is the model, that is compiled with the bundle's profile and options.
    """
    given = split_options(options)[0]
    if model is not None and Path(model).is_dir():
        return _with_new_weights(Path(model), profile, output, inputs, given)
    target = load_profile(profile)
    toolchain = select_toolchain(target)
    if model is None:
        if output is not None or given or inputs is not None:
            raise InputError("-o, --inputs and the options for compiling need a model to build")
        agent = build_agent(toolchain) if target.has_own_runtime else None
        return BuildResult(target.name, toolchain.description, agent)

    # Imported here, so that building the agent alone does not wait for ONNX and TVM.
    from deploykit.package.bundle.folder import check_replaceable
    from deploykit.workflows.bundles.compilation import compile_model

    bundle = Path(f"{Path(model).stem}-{target.name}" if output is None else output)
    check_replaceable(bundle)
    compiled = compile_model(Path(model), target, given, inputs, bundle)
    return _result(compiled.bundle, compiled.notes)


def _with_new_weights(
    path: Path,
    profile: PathLike | None,
    output: PathLike | None,
    inputs: "Inputs | None",
    options: CompileOptions,
) -> BuildResult:
    from deploykit.device.selection import DeviceRequest
    from deploykit.package.bundle.folder import check_replaceable
    from deploykit.workflows.bundles.other_releases import check_if_of_another_release
    from deploykit.workflows.bundles.reweighting import reweight
    from deploykit.workflows.bundles.subjects import check_options_suit_bundle, open_bundle_for
    from deploykit.workflows.bundles.upgrading import should_upgrade, upgrade

    refuse_foreign_file(path)
    check_options_suit_bundle(path, options)
    params = options.get("params")
    if params is None or output is None:
        raise InputError(f"{path}: it is a folder, not a model", "A bundle takes --params and -o.")
    check_replaceable(Path(output))
    old = open_bundle_for(path, profile)
    if should_upgrade(old, Path(params)):
        made = upgrade(old, Path(params), inputs, Path(output))
        note = f"Another release built {path}, so {params} was compiled with its options."
        return _result(made.bundle, [note, *made.notes])
    check_if_of_another_release(old, DeviceRequest())
    bundle = reweight(old, Path(params), Path(output), inputs)
    note = "No reference ran, which takes every weight, so the bundle records no outputs."
    return _result(bundle, [] if bundle.manifest.reference else [note])


def _result(bundle: "Bundle", notes: Sequence[str]) -> BuildResult:
    manifest, toolchain = bundle.manifest, select_toolchain(bundle.manifest.profile)
    return BuildResult(
        profile=manifest.profile.name,
        toolchain=toolchain.description,
        agent=None,
        bundle=bundle.path.absolute(),
        inputs=tuple(Tensor(s.name, s.dtype, s.shape) for s in manifest.inputs),
        outputs=tuple(Tensor(s.name, s.dtype, s.shape) for s in manifest.outputs),
        kernels=tuple(Kernel(k.name, k.nodes, k.schedule, k.tuned) for k in manifest.kernels),
        reference=manifest.reference,
        notes=tuple(notes),
    )
