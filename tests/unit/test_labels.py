"""The order of a folder's samples, and how labels pair with them."""

import hashlib
import json
import uuid

import numpy as np
import pytest

from deploykit.data.datasets import open_dataset
from deploykit.data.file_order import in_order
from deploykit.data.input_rules import InputRules
from deploykit.data.labels import Labels
from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError

RULES = InputRules([TensorSpec("x", "float32", (5,))])
HASHES = [hashlib.md5(bytes([number])).hexdigest() for number in range(200)]
CLASSES = np.random.default_rng(0).integers(5, size=30)
ORDERS = {
    "hashes": sorted(HASHES),
    "short hashes": sorted({f"img_{each[:4]}" for each in HASHES}),
    "hashes of any length": sorted(each[: 6 + n % 5] for n, each in enumerate(HASHES)),
    "uuids": sorted(str(uuid.UUID(each)) for each in HASHES),
    "words": ["Zebra", "ant", "bee"],
    "times": ["t_99.75", "t_100.0", "t_100.25", "t_100.5", "t_101"],
    "numbers": [f"frame{number}" for number in range(120)],
    "classes and numbers": [f"{kind}_{number}" for kind in ("cat", "dog") for number in range(12)],
    "numbers and hashes": [f"{number}_{each}" for number, each in enumerate(HASHES)],
    "two counters": [f"clip{clip}.{frame}" for clip in (9, 10) for frame in range(12)],
}


@pytest.mark.parametrize("kind", ORDERS)
def test_only_numbered_files_go_by_their_numbers(kind):
    names = [f"{name}.npy" for name in ORDERS[kind]]
    assert in_order(names[::-1]) == names


@pytest.fixture
def samples(tmp_path):
    """Each holds the scores of its own class."""
    (tmp_path / "d").mkdir()
    for number, label in enumerate(CLASSES):
        np.save(tmp_path / f"d/my {number}.npy", np.eye(5, dtype=np.float32)[label])
    return open_dataset(tmp_path / "d").samples(RULES)


def accuracy(samples, source):
    labels = Labels(source, samples)
    tally = labels.tally("y")
    for sample, label in zip(samples, labels, strict=True):
        tally.add(sample["x"], label)
    labels.check_fit(tally, range(len(samples)))
    return tally.accuracy


def lines(form):
    return "".join(form.format(number, label) for number, label in list(enumerate(CLASSES))[::-1])


TABLES = {
    "a.csv": "file,label\n" + lines("my {}.npy,{}\n") + "absent.npy,1\n",
    "excel.CSV": "\ufeff" + lines('"my {}.npy";{}.0\r\n') + "\r\n",
    "columns.csv": ",Label,File,size,\n" + lines("7,{1},my {0}.npy,2,\n") + ",,,,\n",
    "a.tsv": lines("images\\my {}.jpg\t{}\n"),
    "a.txt": "# name and class\n" + lines("  d/my {}   {}\n"),
    "a.json": json.dumps({f"my {n}.npy": int(label) for n, label in enumerate(CLASSES)}),
}


def test_labels_may_name_their_files(samples, tmp_path):
    for name, text in TABLES.items():
        (tmp_path / name).write_bytes(text.encode())
        assert accuracy(samples, tmp_path / name) == 1, name
    assert accuracy(samples, {f"my {n}": label for n, label in enumerate(CLASSES)}) == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "my 1.npy,1", "no label for 'my 0.npy' and 28 more"),
        ("a.csv", "my 1.npy,1\nmy 1,2", "two different labels"),
        ("a.csv", lines("my {}.npy,{}.5\n"), "the label of my 0.npy is not a class number"),
        ("a.csv", "my 1.npy,1,2", "line 1 must have a file's name and a class number"),
        ("a.txt", "\n3\n4\n", "2 labels for 30 samples"),
        ("a.json", "3", "must be a list, or one object"),
        ("a.json", '{"my 1.npy": 1, "my 1.npy": 2}', "two different labels"),
        ("a.json", '{"my 1.npy": {"class": 1}}', "not a class number"),
    ],
)
def test_a_wrong_table_is_named(samples, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        Labels(tmp_path / name, samples)


def test_labels_that_fit_far_better_otherwise_give_no_accuracy(samples):
    in_sorted_order = CLASSES[sorted(range(30), key=lambda number: f"{number}.npy")]
    with pytest.raises(InputError, match=r"seem to be in the order of sorted\(\)"):
        accuracy(samples, in_sorted_order)
    for labels in (CLASSES + 1, (CLASSES + 1) % 5):
        with pytest.raises(InputError, match="seem to start from 1"):
            accuracy(samples, labels)
    with pytest.raises(InputError, match="one below the model's classes"):
        accuracy(samples, (CLASSES - 1) % 5)


def test_a_model_that_is_merely_bad_gets_its_accuracy(samples):
    for seed in range(20):
        labels = np.random.default_rng(seed + 1).integers(5, size=30)
        assert accuracy(samples, labels) == (labels == CLASSES).mean()
