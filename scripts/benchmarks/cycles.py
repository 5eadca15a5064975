"""Cycles for each multiply-add of the int8 inner loops, by llvm-mca's model of each CPU.

It needs llvm-objdump and llvm-mca on PATH.
"""

import math
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx

from deploykit.profile.lookup import load_profile
from deploykit.workflows.bundles.compilation import temporary_bundle

CPUS = {
    "cortex-a9": "armhf",
    "cortex-a53": "aarch64",
    "cortex-a55": "aarch64-dotprod",
    "cortex-a76": "aarch64-dotprod",
}
LAYERS = {"1x1 convolution": ((128, 128, 1, 1), 1), "3x3 depthwise": ((128, 1, 3, 3), 128)}
# Multiply-adds in one instruction, by its text.
PRODUCTS = {r"sdot": 16, r"smull2?\s+v\d+\.8h|vmull\.s8": 8, r"smlal2?\s+v\d+\.4s|vmlal\.s16": 4}
ITERATIONS = 200


def layer(filters: tuple[int, ...], groups: int) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        layer (int8[1, 128, 24, 26] x) => (int8[] y) <float s = {{0.013}}, int8 z = {{0}}> {{
            y = QLinearConv<group={groups}>(x, s, z, w, s, z, s, z)
        }}
    """)
    weights = np.random.default_rng(0).integers(-127, 128, filters, np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def products_in(line: str) -> int:
    return sum(count for pattern, count in PRODUCTS.items() if re.match(pattern, line))


def inner_loop(library: Path, flags: list[str]) -> list[str]:
    """Of those with no branch inside, the one that multiplies most. Without its last branch."""
    listing = subprocess.check_output(["llvm-objdump", "-d", "--no-show-raw-insn", *flags, library])
    code = re.findall(r"^ *([0-9a-f]+):\s+([^/@\n]+)", listing.decode(), re.M)
    positions = {int(address, 16): number for number, (address, _) in enumerate(code)}
    loops, straight_from = [], 0
    for number, (_, line) in enumerate(code):
        if branch := re.match(r"(?:b\.?\w{0,2}|cbn?z|tbn?z)\s.*?0x([0-9a-f]+) <", line):
            start = positions.get(int(branch[1], 16), number)
            if straight_from <= start < number:
                loops.append([text for _, text in code[start:number]])
            straight_from = number + 1
    return max(loops, key=lambda loop: sum(map(products_in, loop)))


def cycles(lines: list[str], flags: list[str]) -> float:
    command = ["llvm-mca", *flags, f"--iterations={ITERATIONS}"]
    done = subprocess.run(command, input="\n".join(lines), text=True, stdout=subprocess.PIPE)
    # Its model of the Cortex-A9 crashes on some loops.
    if done.returncode < 0:
        return math.nan
    done.check_returncode()
    return int(re.findall(r"Total Cycles: +(\d+)", done.stdout)[0]) / ITERATIONS


def main() -> None:
    print("| CPU | Layer | Cycles | Its multiplications alone |\n|---|---|---|---|")
    for cpu, parent in CPUS.items():
        for name, shape in LAYERS.items():
            with tempfile.TemporaryDirectory() as scratch:
                board, path = Path(scratch, "board.yaml"), Path(scratch, "layer.onnx")
                board.write_text(f"{{extends: {parent}, cpu: {cpu}}}")
                onnx.save(layer(*shape), path)
                profile = load_profile(board)
                with temporary_bundle(path, profile, {}, None) as compiled:
                    loop = inner_loop(compiled.bundle.path / "model.so", [f"--mcpu={cpu}"])
            triple = "aarch64" if profile.architecture.bits == 64 else "armv7"
            flags = [f"--mtriple={triple}", f"--mcpu={cpu}", "--mattr=+neon"]
            count = sum(map(products_in, loop))
            whole, least = (cycles(part, flags) for part in (loop, [*filter(products_in, loop)]))
            print(f"| {cpu} | {name} | {whole / count:.3f} | {least / count:.3f} |", flush=True)


if __name__ == "__main__":
    main()
