"""The examples in the README and the docs are real."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from helpers import ROOT

import deploykit
from deploykit.cli.main import app
from deploykit.profile.lookup import load_profile
from deploykit.workflows.evaluation.costs import Costs
from deploykit.workflows.matrix.config import read_matrix

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, *names):
    pages = [page for page in PAGES if not names or page.name in names]
    found = [b for p in pages for b in re.findall(rf"```{language}\n(.*?)```", p.read_text(), re.S)]
    assert found
    return found


def run_steps(steps, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["sh", "-exc", "\n".join(steps)]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def detector_steps():
    """The tutorial's second half."""
    steps = [
        line for line in "".join(blocks("sh", "tutorial.md")).splitlines() if "ssh://" not in line
    ]
    return steps[next(i for i, line in enumerate(steps) if "mediapipe" in line) :]


def test_every_command_parses():
    lines = re.findall(r"^(?:\w+\$ )?deploykit (.*)", "".join(blocks("sh")), re.M)
    for line in lines:
        command, words = (
            typer.main.get_command(app),
            shlex.split(line.partition(" > ")[0], comments=True),
        )
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)
    assert len(lines) > 30


def test_every_option_in_the_text_exists():
    commands = list(typer.main.get_command(app).commands.values())
    commands += [
        inner for command in commands for inner in getattr(command, "commands", {}).values()
    ]
    known = {
        option
        for command in commands
        for parameter in command.params
        for option in (*parameter.opts, *parameter.secondary_opts)
    }
    of_others = {
        "--help",
        "--use_fast_math",
        "--install-completion",
        "--deploykit-profile",
        "--deploykit-device",
        "--host",
        "--symbolic",
    }
    for page in PAGES:
        assert set(re.findall(r"`(--[\w-]+)", page.read_text())) <= known | of_others, page.name


@pytest.mark.parametrize("page", ["tutorial.md", "speed.md", "shipping.md", "gpus.md"])
def test_the_steps_that_need_no_board_run(tmp_path, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    steps = [line for line in "".join(blocks("sh", page)).splitlines() if "ssh://" not in line]
    if page == "tutorial.md":
        steps = steps[: steps.index(detector_steps()[0])]
    programs = blocks("c", page) if page == "shipping.md" else []
    for program, (folder, name) in zip(
        programs, [("sdk", "deploykit"), ("static", "digits")], strict=False
    ):
        (tmp_path / f"{name}.c").write_text(program)
        steps.append(f"{folder}/bin/cc -I{folder}/include {name}.c -L{folder}/lib -l{name} -o main")
        steps.append("qemu-armeb main")
    printed = run_steps(steps, tmp_path)
    if page == "tutorial.md":
        assert printed.endswith("It is a 1.\n")


@pytest.fixture
def with_detector(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    try:
        run_steps(detector_steps()[:1], tmp_path)
    except subprocess.CalledProcessError:
        pytest.skip("the wheel with the tutorial's detector cannot be fetched")


def test_the_tutorials_detector_keeps_its_boxes(with_detector, tmp_path, monkeypatch):
    assert blocks("yaml", "tutorial.md") == [(ROOT / "examples/faces.yaml").read_text()]
    run_steps(["python examples/make_photos.py photos 60"], tmp_path)
    # The costs take two compilations.
    module = importlib.import_module("deploykit.workflows.quantize")
    monkeypatch.setattr(module, "costs_of", lambda *_: Costs())
    result = deploykit.quantize(
        tmp_path / "examples/faces.yaml", dataset=tmp_path / "photos", output=tmp_path / "q.onnx"
    )
    assert result.after.measures["boxes_kept"] >= 0.97
    assert result.left_in_float == {}


@pytest.mark.skipif(not os.environ.get("DEPLOYKIT_TEST_TUTORIAL"), reason="it takes minutes")
@pytest.mark.timeout(1800)
def test_the_tutorials_programs_find_the_faces(with_detector, tmp_path):
    printed = run_steps(detector_steps()[1:], tmp_path)
    on_mips, on_pi = re.findall(r"frame 0\n((?:0 .*\n)+)", printed)
    assert on_mips.count("\n") == on_pi.count("\n") == 3


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\| \[[^]]+\]\((docs/[^)]+)\) \|", (ROOT / "README.md").read_text())
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_yaml_examples_load(tmp_path):
    for page, load in (
        ("targets.md", load_profile),
        ("gpus.md", load_profile),
        ("ci.md", read_matrix),
    ):
        for text in blocks("yaml", page):
            (tmp_path / "example.yaml").write_text(text)
            assert load(tmp_path / "example.yaml")


@pytest.mark.parametrize(
    ("page", "runner"), [("commands.md", []), ("data.md", []), ("ci.md", ["-m", "pytest"])]
)
def test_python_examples_run(tmp_path, page, runner):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "example.py").write_text("".join(blocks("python", page)))
    subprocess.run([sys.executable, *runner, "example.py"], cwd=tmp_path, check=True)
