"""Tries every shipped profile, and rewrites the table in docs/targets.md.

Usage: `support_table.py MNIST_FOLDER MOBILENETV2.onnx [PROFILE...]`. Rows that are not named stay.
So does the last column, which records what `scripts/real-kernels` has passed on.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deploykit.profile.host import why_host_cannot_run
from deploykit.profile.lookup import load_profile, shipped_profiles
from deploykit.support.processes import usable_cores
from deploykit.toolchain.selection import select_toolchain

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/targets.md"
HEADER = (
    "| Profile | Byte order | Ran on | MNIST | Every dtype | MobileNetV2 | Exports "
    + "| Real kernel |\n"
    + "|---" * 8
    + "|\n"
)


def outcome(*arguments: object, **environment: str) -> str:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        print(
            *arguments,
            environment,
            (done.stdout + done.stderr)[-3000:],
            file=sys.stderr,
            flush=True,
        )
    return "FAILED" if done.returncode else "passed"


def row(name: str, mnist: Path, mobilenet: Path) -> str:
    profile, target = load_profile(name), ("--profile", name)
    native = not why_host_cannot_run(profile)
    with tempfile.TemporaryDirectory() as folder:
        built = outcome("deploykit", "build", *target, mobilenet, "-o", f"{folder}/bundle")
        if not native and name == "x86-64-v4":
            place, results = "nothing", [built.replace("passed", "only built")] * 4
        else:
            place = "this machine" if native else f"QEMU, {profile.emulator.cpu}"
            pytest = ("pytest", "-qx", "--tb=short", f"--basetemp={folder}/t")
            exports = ("tests/shipping/test_export.py", "-k", "cmake")
            results = [
                outcome("deploykit", "verify", *target, mnist / "model.onnx", "--inputs", mnist),
                outcome(*pytest, "tests/device/test_arithmetic.py", DEPLOYKIT_TEST_PROFILES=name),
                outcome("deploykit", "verify", f"{folder}/bundle"),
                outcome(*pytest, *exports, DEPLOYKIT_TEST_PROFILES=name),
            ]
            if profile.toolchain.glibc and not select_toolchain(profile).sysroot:
                # There is no libc to run a dynamic program with.
                results[-1] = "not run"
    earlier = re.search(rf"^\| `{name}` \|.* (?:\| )([^|]+) \|$", PAGE.read_text(), re.M)
    results.append(earlier[1] if earlier else "not run")
    line = f"| `{name}` | {profile.architecture.byte_order} | {place} | {' | '.join(results)} |\n"
    print(line, end="", flush=True)
    return line


def main(mnist: str, mobilenet: str, *names: str) -> None:
    models = Path(mnist).absolute(), Path(mobilenet).absolute()
    with ThreadPoolExecutor(usable_cores()) as pool:
        # A board runs the agent of the profile that it extends.
        shipped = map(load_profile, shipped_profiles())
        on_cpu = [profile.name for profile in shipped if not (profile.gpu or profile.clock_mhz)]
        fresh = list(pool.map(lambda name: row(name, *models), names or on_cpu))
    before, _, rest = PAGE.read_text().partition(HEADER)
    old = re.match(r"(\|.*\n)*", rest)[0]
    rows = {line.split()[1]: line for line in (*old.splitlines(keepends=True), *fresh)}
    PAGE.write_text(before + HEADER + "".join(sorted(rows.values())) + rest.removeprefix(old))
    sys.exit(any("FAILED" in line for line in fresh))


if __name__ == "__main__":
    main(*sys.argv[1:])
