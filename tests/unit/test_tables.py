"""CSV files as datasets, and labels in the forms that people have."""

import numpy as np
import pytest

from deploykit.data.datasets import open_dataset
from deploykit.data.input_rules import InputRules
from deploykit.data.labels import Labels
from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError

RULES = InputRules([TensorSpec("x", "float32", ("batch", 2))])
TABLES = {
    "plain": b"a,b,kind\n1.5,-2,dog\n0.125,4e3,cat\n",
    "pandas": b",0,1,kind\n0,1.5,-2,dog\n1,0.125,4e3,cat\n",
    "german": "Messung;;\r\n;;\r\n°C;b;kind\r\n1,5;-2;dog\r\n0,125;4000;cat\r\n".encode("cp1252"),
    "unicode": "id\ta\tb\tkind\n7\t1.5\t-2\tdog\n8\t.125\t4000\tcat\n".encode("utf-16"),
    "named": b'kind,x_1,day,x_0\n"dog", -2,1,1.5\n\ncat,4000,2,0.125,\n',
    "capitals": b"A,B,KIND\n1.5,-2,1\n0.125,4e3,0\n",
    "numpy": b"# a,a,file,kind\n1.5,-2,p.wav,1\n0.125,4e3,q.wav,0\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_features_and_labels(name, tmp_path):
    (tmp_path / "d.csv").write_bytes(TABLES[name])
    samples = open_dataset(tmp_path / "d.csv", "kind").samples(RULES)
    wanted = np.array([[[1.5, -2]], [[0.125, 4000]]], np.float32)
    np.testing.assert_array_equal([each["x"] for each in samples], wanted, strict=True)
    assert np.concatenate(list(Labels("kind", samples))).tolist() == [1, 0]


def test_an_order_that_the_header_does_not_confirm_is_said(tmp_path):
    def notes(header):
        (tmp_path / "d.csv").write_text(f"{header}\n1,2\n")
        return open_dataset(tmp_path / "d.csv").samples(RULES).notes()

    assert notes("x_1,x_0") == []
    assert notes("width,height")[0].endswith("trained: 'width', 'height'.")


def test_each_input_takes_its_own_column(tmp_path):
    (tmp_path / "d.csv").write_text(f"count,weight,on\n{2**62 + 1},2.5,TRUE\n")
    types = {"weight": "float32", "count": "int64", "on": "bool"}
    rules = InputRules([TensorSpec(name, dtype, ("n", 1)) for name, dtype in types.items()])
    (sample,) = open_dataset(tmp_path / "d.csv").samples(rules)
    assert [sample[name].tolist() for name in types] == [[[2.5]], [[2**62 + 1]], [[True]]]
    (tmp_path / "d.csv").write_text("count,weight,on\n1.5,2.5,0\n")
    with pytest.raises(InputError, match=r"d\.csv:2: column 'count' holds 1\.5"):
        open_dataset(tmp_path / "d.csv").samples(rules)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,4\n", ":1: it holds numbers, where a header"),
        ("a,b\n1,2\n3,\n5,6\n", ":3: column 'b' is empty"),
        ("a,b\n1,2\n3,4,5\n5,6\n", ":3: it has 3 cells"),
        ("a;b\n1,234;2\n", ":2: column 'a' holds '1,234'"),
        ("a;b\n1.234;2,5\n", ":2: column 'a' holds '1.234'"),
        ("a,b,c\n1,2,3\n", "3 columns of numbers"),
        ("id,a,label\n1,2,3\n", "1 columns of numbers"),
        ("name,a,b\np,1,2\nTotal,1,2\n", ":3: 'Total' is no sample"),
        ("f10,f9\n1,2\n", "'f10' stands before 'f9'"),
        ("a,b\n", "no samples"),
    ],
)
def test_a_doubtful_table_is_refused(text, message, tmp_path):
    (tmp_path / "d.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path / "d.csv").samples(RULES)


CLASSES = np.arange(30) % 3
NAMES = np.array(["ant", "big cat", "dog"])
SCORES = InputRules([TensorSpec("x", "float32", (3,))])
LABELS = {
    "numbers.txt": "\r\n".join(map(str, CLASSES)),
    "names.txt": "\n".join(NAMES[CLASSES]),
    "headed.csv": "\n".join(["digit", *map(str, CLASSES)]),
    "column.csv": "id;label\n" + "".join(f"{i};{NAMES[n]}\n" for i, n in enumerate(CLASSES)),
    "one-hot.csv": "a,b,c\n" + "1,0,0\n0,1,0\n0,0,1\n" * 10,
    "list.json": str(CLASSES.tolist()),
}


def accuracy(samples, source, classes=()):
    labels = Labels(source, samples, classes)
    tally = labels.tally("y")
    for sample, label in zip(samples, labels, strict=True):
        tally.add(sample["x"], label)
    labels.check_fit(tally, range(len(samples)))
    return tally.accuracy


def test_labels_may_go_by_position(tmp_path):
    samples = open_dataset({"x": np.eye(3)[CLASSES]}).samples(SCORES)
    for name, text in LABELS.items():
        (tmp_path / name).write_text(text)
        assert accuracy(samples, tmp_path / name) == 1, name
    assert accuracy(samples, np.eye(3)[CLASSES]) == accuracy(samples, list(NAMES[CLASSES])) == 1


def test_names_are_not_numbered_by_a_guess_that_is_wrong():
    samples, names = open_dataset({"x": np.eye(3)[CLASSES]}).samples(SCORES), NAMES[[2, 0, 1]]
    with pytest.raises(InputError, match="not to be in the order in which their names sort"):
        accuracy(samples, names[CLASSES])
    with pytest.raises(InputError, match="'Ant' and 'ant' seem to be one class"):
        accuracy(samples, np.array(["ant", "Ant", "dog"])[CLASSES])
    with pytest.raises(InputError, match="the labels name 2 classes"):
        accuracy(samples, NAMES[CLASSES % 2])
    with pytest.raises(InputError, match="'ant', which is none of the model's classes"):
        accuracy(samples, names[CLASSES], ["dog", "ants", "big cat"])
    assert accuracy(samples, names[CLASSES], list(names)) == 1


def test_subfolders_are_classes(tmp_path):
    names = ["dog", "ant", "big cat"]
    for number, label in enumerate(CLASSES):
        (tmp_path / "d" / names[label]).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"d/{names[label]}/{number // 3}.npy", np.eye(3)[label])
    samples = open_dataset(tmp_path / "d").samples(SCORES)
    assert accuracy(samples, tmp_path / "d", names) == 1
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert accuracy(samples, tmp_path / "classes.txt") == 1
    by_path = {f"all/{name}/{i}.jpg": n for n, name in enumerate(names) for i in range(10)}
    assert accuracy(samples, by_path) == 1
