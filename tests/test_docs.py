"""The examples in the README and the docs are real."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer
from helpers import ROOT

from deploykit.cli.main import app
from deploykit.profile.lookup import load_profile
from deploykit.workflows.ci_config import read_matrix

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, *names):
    pages = [page for page in PAGES if not names or page.name in names]
    found = [b for p in pages for b in re.findall(rf"```{language}\n(.*?)```", p.read_text(), re.S)]
    assert found
    return found


def test_commands_and_their_options_exist():
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"^(?:\w+\$ )?deploykit (.*)", "".join(blocks("sh")), re.M):
        name, *words = shlex.split(line, comments=True)
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in words if word.startswith("-")} <= options, line


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_yaml_examples_load(tmp_path):
    for page, load in (("targets.md", load_profile), ("ci.md", read_matrix)):
        for text in blocks("yaml", page):
            (tmp_path / "example.yaml").write_text(text)
            assert load(tmp_path / "example.yaml")


@pytest.mark.parametrize(("page", "runner"), [("commands.md", []), ("ci.md", ["-m", "pytest"])])
def test_python_examples_run(tmp_path, page, runner):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "example.py").write_text("".join(blocks("python", page)))
    subprocess.run([sys.executable, *runner, "example.py"], cwd=tmp_path, check=True)
