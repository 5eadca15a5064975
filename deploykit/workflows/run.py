"""The run verb."""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from deploykit.data.array_files import write_npz
from deploykit.data.datasets import DatasetSource, Samples, open_dataset
from deploykit.data.max_shapes import MaxShapes
from deploykit.data.stacking import Stacks
from deploykit.data.tensors import Array
from deploykit.device.selection import reached
from deploykit.errors import InputError
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.support import progress
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.subjects import Subject, check_threads, resolve_subject
from deploykit.workflows.options import DeviceOptions, refuse_unused
from deploykit.workflows.shared.cases import Inputs, given_cases, samples_for
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.shared.streaming import take_step


@dataclass(frozen=True)
class RunResult:
    profile: str
    device: str
    emulated: bool
    outputs: dict[str, Array]
    """By ONNX name. A dataset's are stacked on a new first axis."""
    saved_to: Path | None
    samples: int | None = None
    """Of the dataset."""
    notes: tuple[str, ...] = ()


def run(
    bundle: PathLike,
    inputs: Inputs | None = None,
    *,
    dataset: DatasetSource | None = None,
    outputs: PathLike | None = None,
    profile: PathLike | None = None,
    params: PathLike | None = None,
    threads: int | None = None,
    max_shapes: MaxShapes | None = None,
    **options: Unpack[DeviceOptions],
) -> RunResult:
    """Runs a bundle on a device. `outputs` names an .npz file in which to save the results.

    `inputs` is a file, a test_data_set folder, or arrays by name. In its place, a `dataset`'s
    samples run in order, with state carried. If `profile` is given, the bundle must be for it.
    """
    if (inputs is None) == (dataset is None):
        raise InputError("run needs one of --inputs and --dataset")
    check_threads(threads)
    if not options.get("aot"):
        refuse_unused("goes with --aot", max_shapes=max_shapes)
    saved_to = None if outputs is None else Path(outputs).absolute()
    if saved_to and (saved_to.suffix.lower() != ".npz" or saved_to.is_dir()):
        raise InputError(f"{outputs}: --outputs must name an .npz file")
    if not Path(bundle).is_dir():
        open_bundle(Path(bundle))
    given = {"params": params, "max_shapes": max_shapes, **options}
    subject = resolve_subject(bundle, profile, given)
    with subject.as_bundle(None) as opened:
        if dataset is not None:
            samples = samples_for(open_dataset(dataset), opened.manifest)
            return _run_dataset(subject, opened, samples, threads, saved_to)
        assert inputs is not None
        case, *others = given_cases(inputs, opened.manifest)
        if others:
            hint = f"Name one, such as {case.name}, or run them all with --dataset."
            raise InputError(f"{inputs}: it holds several sets of inputs", hint)
        with reached(subject.profile, subject.request) as device, device.open() as session:
            session.use_threads(threads)
            model = session.load(program_of(opened))
            with progress.step(f"Running on {session.device}"):
                results = model.run(case.inputs)
    if saved_to:
        write_npz(saved_to, results)
    return RunResult(subject.profile.name, session.device, session.emulated, results, saved_to)


def _run_dataset(
    subject: Subject, bundle: Bundle, samples: Samples, threads: int | None, saved_to: Path | None
) -> RunResult:
    with Stacks() as stacks:
        with reached(subject.profile, subject.request) as device, device.open() as session:
            session.use_threads(threads)
            model = session.load(program_of(bundle))
            with progress.step(f"Running on {session.device}", len(samples)) as advance:
                for number, sample in enumerate(samples):
                    outputs = take_step(model, samples, number, sample)
                    stacks.append(outputs, samples.name_of(number))
                    advance(1)
        if saved_to:
            stacks.write_npz(saved_to)
        place = subject.profile.name, session.device, session.emulated
        return RunResult(*place, stacks.arrays(), saved_to, len(samples), tuple(samples.notes()))
