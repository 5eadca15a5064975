"""Installed outside the checkout, deploykit does the main job."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest
from helpers import DIGITS, ROOT
from uv import find_uv_bin


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_main_job(tmp_path, origin):
    uv, source, environment = find_uv_bin(), tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    if origin == "wheel":
        run(uv, "build", "--out-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
            run("git", *step, cwd=source)
        package = f"git+{source.as_uri()}"
    run(uv, "venv", "--python", sys.executable, environment)
    run(uv, "pip", "install", "--no-deps", "--python", environment, package)
    shutil.rmtree(source)
    # The dependencies are borrowed, without running the .pth file that finds the checkout.
    (site,) = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = "import deploykit; print(deploykit.__file__)"
    assert run(environment / "bin/python", "-c", where, cwd=tmp_path).startswith(str(site))
    command = environment / "bin/deploykit"
    run(command, "build", "--profile", "armeb", cwd=tmp_path)
    report = run(command, "verify", DIGITS, "--profile", "armeb", "--json", cwd=tmp_path)
    assert json.loads(report)["passed"]
