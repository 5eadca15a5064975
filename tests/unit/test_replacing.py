"""What is written over keeps its place and its mode, and is never left half done."""

import os
import stat
from pathlib import Path

import pytest

from deploykit.errors import InputError
from deploykit.support.files import check_replaceable, replacing


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


OLD = {"both": "old", "gone/a": "old", "kind": "old", "sub/both": "old", "sub/gone": "old"}
NEW = {"both": "new", "fresh/a": "new", "kind/a": "new", "sub/both": "new"}


def test_a_file_keeps_its_mode_and_its_draft_is_private(tmp_path):
    fill(tmp_path, {"out": "old"})
    (tmp_path / "out").chmod(0o640)
    with replacing(tmp_path / "out") as draft:
        draft.write_text("new")
        assert mode(draft) == 0o600
    assert (contents(tmp_path), mode(tmp_path / "out")) == ({"out": "new"}, 0o640)


def test_the_working_folder_stays_and_keeps_its_modes(tmp_path, monkeypatch):
    fill(folder := tmp_path / "out", OLD)
    modes = {".": 0o2750, "sub": 0o700, "sub/both": 0o600}
    for name, wanted in modes.items():
        (folder / name).chmod(wanted)
    fill(folder, {".out.0123abcd.part/a": "what a killed command left"})
    monkeypatch.chdir(folder)
    with replacing(Path()) as draft:
        fill(draft, NEW)
        check_replaceable(Path(), lambda name: name in {*OLD, "gone", "sub"}, "writing", "")
    assert contents(Path()) == NEW
    assert {name: mode(Path(name)) for name in modes} == modes
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("step", range(9))
def test_an_interrupt_between_two_moves_restores_the_folder(tmp_path, monkeypatch, step):
    fill(tmp_path, OLD)
    rename, numbers = Path.rename, iter(range(99))

    def interrupted(source, destination):
        if next(numbers) == step:
            raise KeyboardInterrupt
        rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path) as draft:
        fill(draft, NEW)
    assert contents(tmp_path) == OLD


def test_a_file_takes_the_place_of_no_pipe_or_folder(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    fill(tmp_path, {"folder/a": "old"})
    for name in ("pipe", "folder"):
        with pytest.raises(InputError, match="cannot write"), replacing(tmp_path / name) as draft:
            draft.write_text("new")
    assert ((tmp_path / "pipe").is_fifo(), contents(tmp_path)) == (True, {"folder/a": "old"})
