import shutil
from pathlib import Path

import pytest


@pytest.fixture
def old(tmp_path, monkeypatch):
    """The working folder, with a copy of every stored file."""
    folder = shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")
    monkeypatch.chdir(folder)
    return folder
