"""What the two kinds of export cost: --aot's size on armeb and its speed, and the SDK's memory.

Usage: shipping.py MODEL.onnx... Their shapes must be fixed.
"""

import io
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

import deploykit
from deploykit.data.params import read_params
from deploykit.device.selection import DeviceRequest, reached
from deploykit.package.bundle.folder import open_bundle
from deploykit.workflows.shared.cases import recorded_case
from deploykit.workflows.shared.programs import program_of

TURNS = 100
# For each byte that it reads, it runs twice and prints how long the second run took.
TIMER = r"""
#include <MODEL.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}
int main(void) {
  float *in = aligned_alloc(64, 4 * MODEL_INPUT0_COUNT + 64);
  float* out = malloc(4 * MODEL_OUTPUT0_COUNT);
  void* workspace = malloc(MODEL_WORKSPACE_BYTES);
  if (fread(in, 4, MODEL_INPUT0_COUNT, stdin) != MODEL_INPUT0_COUNT) return 1;
  while (getchar() != EOF) {
    RUN;
    double start = now();
    RUN;
    printf("%.9f\n", now() - start), fflush(stdout);
  }
}
"""


def linked(export: deploykit.ExportResult, source: str, program: Path, *flags: str) -> Path:
    program.with_suffix(".c").write_text(source)
    compiler = [export.folder / "bin/cc", "-I", export.folder / "include", *flags]
    subprocess.run(
        [*compiler, program.with_suffix(".c"), export.library, "-o", program], check=True
    )
    return program


def loaded_bytes(path: Path) -> int:
    with path.open("rb") as file:
        sections = ELFFile(file).iter_sections()
        return sum(
            s["sh_size"] for s in sections if s["sh_flags"] & 2 and s["sh_type"] != "SHT_NOBITS"
        )


def timer(
    export: deploykit.ExportResult, program: Path, run: str = "MODEL_run(in, out, workspace)"
) -> Path:
    return linked(export, TIMER.replace("RUN", run), program)


def size(model: Path, folder: Path) -> str:
    """All that the program gains is counted, but the weights and the kernels' machine code."""
    bundle = deploykit.build(model, profile="armeb", output=folder / "armeb").bundle
    export = deploykit.export(bundle, output=folder / "armeb-aot", aot=True, name="MODEL")
    gained = loaded_bytes(timer(export, folder / "with")) - loaded_bytes(
        timer(export, folder / "without", "(void)out, (void)workspace")
    )
    weights = sum(array.nbytes for array in read_params(bundle / "model.params").values())
    # All other functions have sections of their own.
    merged = ELFFile(io.BytesIO(subprocess.check_output(["ar", "p", export.library])))
    kernels = merged.get_section_by_name(".text")["sh_size"]
    extra = (gained - weights - kernels) / 1e3
    return f"{extra:.1f} KB to {kernels / 1e3:.0f} KB of kernels and {weights / 1e6:.2f} MB"


def speed(path: Path, folder: Path) -> str:
    bundle, export = (
        open_bundle(path),
        deploykit.export(path, output=folder / "aot", aot=True, name="MODEL"),
    )
    inputs, turns = recorded_case(bundle).inputs, []
    with (
        subprocess.Popen(
            [timer(export, folder / "timer")], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as child,
        reached(bundle.manifest.profile, DeviceRequest()) as device,
        device.open() as session,
    ):
        session.use_threads(1)
        (model := session.load(program_of(bundle))).set_inputs(inputs)
        child.stdin.write(next(iter(inputs.values())).tobytes())
        for _ in range(TURNS):
            child.stdin.write(b".")
            child.stdin.flush()
            turns.append(float(child.stdout.readline()) / model.time(1, 1)[0])
    return f"{statistics.median(turns):.3f} of the bundle's time"


def memory(bundle: Path, folder: Path) -> str:
    source = """
        #include <deploykit.h>
        #include <stdio.h>
        int main(int n, char** words) {
          deploykit_model* model;
          if (deploykit_open(words[1], &model)) return 1;
          FILE* status = fopen("/proc/self/status", "r");
          for (int c; (c = getc(status)) != EOF;) putchar(c);
        }
    """
    program = linked(deploykit.export(bundle, output=folder / "sdk"), source, folder / "open")
    peak = 1024 * int(subprocess.check_output([program, bundle]).split(b"VmHWM:")[1].split()[0])
    weights = (bundle / "model.params").stat().st_size
    return f"a peak of {peak / 1e6:.1f} MB for {weights / 1e6:.1f} MB of weights"


def main(models: list[Path]) -> None:
    # Cores differ in what else runs on them.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for model in models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            bundle = deploykit.build(model, profile="host", output=folder / "host").bundle
            print(f"{model.stem}: --aot adds {size(model, folder)}")
            print(
                f"  and takes {speed(bundle, folder)}. The SDK loads with {memory(bundle, folder)}."
            )


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
