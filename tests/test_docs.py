"""The examples in the README and the docs are real."""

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

from deploykit.cli.main import app
from deploykit.profile.lookup import load_profile
from deploykit.workflows.matrix.config import read_matrix

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, *names):
    pages = [page for page in PAGES if not names or page.name in names]
    found = [b for p in pages for b in re.findall(rf"```{language}\n(.*?)```", p.read_text(), re.S)]
    assert found
    return found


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
    programs = blocks("c", page) if page == "shipping.md" else []
    for program, (folder, name) in zip(
        programs, [("sdk", "deploykit"), ("static", "digits")], strict=False
    ):
        (tmp_path / f"{name}.c").write_text(program)
        steps.append(f"{folder}/bin/cc -I{folder}/include {name}.c -L{folder}/lib -l{name} -o main")
        steps.append("qemu-armeb main")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["sh", "-exc", "\n".join(steps)]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    if page == "tutorial.md":
        assert printed.endswith("It is a 1.\n")


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\(((?!https:)[^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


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
