"""The CPU time of a first build, beside another release's: `cold_build.py OTHER_CHECKOUT`."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def cpu_seconds(checkout: Path, cache: Path, profile: str | Path) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    command = [sys.executable, "-m", "deploykit", "build", "--profile", str(profile)]
    environment = os.environ | {"DEPLOYKIT_CACHE": str(cache)}
    subprocess.run(command, cwd=checkout, env=environment, check=True, capture_output=True)
    return used() - before


def main(other: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (second := scratch / "a7.yaml").write_text("{extends: armeb, cpu: cortex-a7}")
        theirs = cpu_seconds(Path(other), scratch / "theirs", "armeb")
        ours = cpu_seconds(ROOT, scratch / "ours", "armeb")
        again = cpu_seconds(ROOT, scratch / "ours", second)
    print("| Build | CPU time | Ratio |\n|---|---|---|")
    print(f"| `armeb`, by the other release | {theirs:.1f} s | |")
    print(f"| `armeb` | {ours:.1f} s | {ours / theirs:.2f} of the other's |")
    print(f"| Then a Cortex-A7 of the same ABI | {again:.1f} s | {again / ours:.2f} of the first |")


if __name__ == "__main__":
    main(*sys.argv[1:])
