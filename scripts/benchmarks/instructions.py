"""Instructions under QEMU, beside stock TVM's: `instructions.py MODEL.onnx [PROFILE]`."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import deploykit
from deploykit.compiler.target import llvm_target
from deploykit.data.params import write_params
from deploykit.device.counting import count_instructions
from deploykit.package.bundle.folder import open_bundle
from deploykit.support.processes import run_commands
from deploykit.toolchain.selection import select_toolchain
from deploykit.workflows.shared.cases import recorded_case
from deploykit.workflows.shared.programs import program_of

PATIENCE_SECONDS = 3600


def main(model: str, name: str = "armeb") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        bundle = open_bundle(deploykit.build(model, profile=name, output=folder / "ours").bundle)
        profile, ours = bundle.manifest.profile, program_of(bundle)
        stock = replace(ours, library=folder / "stock.so", params=folder / "none.params")

        def link(output: str, objects: list[str]) -> None:
            run_commands([select_toolchain(profile).link_library(objects, Path(output))])

        executable = relax.build(from_onnx(onnx.load(model)), llvm_target(profile))
        executable.export_library(str(stock.library), fcompile=link)
        write_params(stock.params, {})
        inputs = recorded_case(bundle).inputs
        counts = [count_instructions(profile, p, inputs, PATIENCE_SECONDS) for p in (ours, stock)]
    print(f"deploykit {counts[0]:,}, stock TVM {counts[1]:,}: {counts[0] / counts[1]:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
