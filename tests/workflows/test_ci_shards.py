"""The shares of a CI file hold each cell once."""

import json

import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.workflows.matrix.config import read_matrix
from deploykit.workflows.matrix.shards import share_of


def ci_file(folder, **fields):
    (folder / "ci.yaml").write_text(json.dumps(fields))
    return folder / "ci.yaml"


def test_every_cell_is_in_one_share(tmp_path):
    path = ci_file(tmp_path, models=list("abcde"), profiles=["mips", "armeb", "host"])
    tasks = read_matrix(path).tasks
    for count in range(1, 16):
        shares = [share_of(tasks, f"{number + 1}/{count}") for number in range(count)]
        assert sorted(id(task) for share in shares for task in share) == sorted(map(id, tasks))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert {task.profile for task in share_of(tasks, "1/3")} == {"armeb"}
    for shard in ("0/3", "4/3", "3", "1/16"):
        with pytest.raises(deploykit.InputError, match=f"--shard {shard}"):
            share_of(tasks, shard)


def test_another_share_s_cell_is_not_missing_from_the_baseline(cli, tmp_path):
    saved(model_of("y = Neg(x)", {"x": normal(2)}), tmp_path / "b.onnx")
    path = ci_file(tmp_path, models=["a.onnx", "b.onnx"], profiles=["armeb"], instructions=True)
    cells = [{"model": name, "profile": "armeb", "instructions": 10**9} for name in ("a", "b", "c")]
    (tmp_path / "old.json").write_text(json.dumps({"format_version": 1, "cells": cells}))
    result = deploykit.ci(path, shard="2/2", baseline=tmp_path / "old.json")
    assert [(cell.model, cell.status) for cell in result.cells] == [
        ("b", "passed"),
        ("c", "missing"),
    ]
    assert "every cell" in cli("ci", path, "--shard=1/2", "--update-baseline").err
