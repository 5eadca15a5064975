"""What a diagnosis leaves on disk: a reproducer and, if asked for, every kernel's results."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from deploykit.compiler.driver import GRAPHS, IR
from deploykit.compiler.tuning.records import SiteRecord, new_records, write_records
from deploykit.data.array_files import write_npz
from deploykit.data.tensors import Tensors
from deploykit.frontend.pieces import Cutter, Piece, specs_of
from deploykit.profile.writing import profile_yaml
from deploykit.support.files import check_replaceable, replacing, write_script
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.diagnosis.walk import Step

INDEX = "kernels.jsonl"
REPRODUCER = "reproducer"
_TENSORS = "tensors"


@contextmanager
def dumping(path: Path) -> Iterator[Path]:
    """Yields a folder that then takes the place of `path`, which may only be an earlier dump."""
    is_dump = (path / INDEX).is_file()
    own = {INDEX, IR, GRAPHS, REPRODUCER, _TENSORS} if is_dump else set()
    hint = "Give --dump a new or empty folder."
    check_replaceable(path, lambda name: name.partition("/")[0] in own, "writing a dump", hint)
    with replacing(path) as draft:
        (draft / _TENSORS).mkdir(parents=True)
        (draft / INDEX).touch()
        yield draft


def dump_step(folder: Path, number: int, step: Step) -> None:
    """Results are in the kernel's own axis order, which the index gives."""
    name = f"{_TENSORS}/{number:04}.npz"
    sides = {"device": step.on_device, "host": step.on_host}
    write_npz(
        folder / name,
        {f"{side}_{i}": a for side, arrays in sides.items() for i, a in enumerate(arrays)},
    )
    values = [v and {"name": v.spec.name, "axis_order": v.order} for v in step.origin.results]
    entry = {"file": name, "kernel": step.kernel.name, "nodes": step.kernel.nodes, "values": values}
    with (folder / INDEX).open("a") as index:
        print(json.dumps(entry), file=index)


def write_reproducer(setup: Setup, piece: Piece, inputs: Tensors, folder: Path) -> str:
    """Returns the command, which runs in `folder`. Unlike the compiler's, it holds real weights."""
    manifest = setup.bundle.manifest
    weights = setup.model.weights if setup.model else setup.bundle.source_weights()
    words = ["deploykit", "verify", "model.onnx", "--profile", "profile.yaml"]
    if inputs:
        words += ["--inputs", "test_data_set_0"]
    words += [
        word for name in manifest.options.disabled_passes for word in ("--disable-pass", name)
    ]
    words += ["--device", setup.device_option] if setup.device_option else []
    if manifest.options.choices:
        words += ["--records", "records.json"]
    with replacing(folder) as draft:
        (draft / "test_data_set_0").mkdir(parents=True)
        model = Cutter(setup.graph).model(piece, specs_of(inputs), weights)
        (draft / "model.onnx").write_bytes(model.SerializeToString())
        for index, (name, array) in enumerate(inputs.items()):
            tensor = onnx.numpy_helper.from_array(array, name)
            (draft / f"test_data_set_0/input_{index}.pb").write_bytes(tensor.SerializeToString())
        (draft / "profile.yaml").write_text(profile_yaml(manifest.profile), encoding="utf-8")
        if chosen := manifest.options.choices:
            sites = {key: SiteRecord(choices=choices) for key, choices in chosen.items()}
            write_records(
                draft / "records.json",
                new_records(manifest.profile, 1, "seconds").model_copy(update={"sites": sites}),
            )
        write_script(draft / "run.sh", words)
    return shlex.join(words)
