"""Reading datasets and labels, and finding likely state."""

import tracemalloc

import numpy as np
import onnx
import pytest
import safetensors.numpy
from helpers import normal

from deploykit.data.datasets import open_dataset
from deploykit.data.input_rules import InputRules
from deploykit.data.labels import Labels
from deploykit.data.stacking import Stacks
from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError
from deploykit.frontend.state_pairs import likely_pairs

X = normal(12, 2, 3)
RULES = InputRules([TensorSpec("x", "float32", (1, 2, 3))])


def folder_of(path, write):
    path.mkdir()
    for number, sample in enumerate(X):
        write(path, number, sample)
    return path


def write_protobuf(folder, number, sample):
    (folder / f"test_data_set_{number}").mkdir()
    content = onnx.numpy_helper.from_array(sample[None]).SerializeToString()
    (folder / f"test_data_set_{number}/input_0.pb").write_bytes(content)


WRITERS = {
    "a.npy": lambda path: np.save(path, X),
    "with batch.npy": lambda path: np.save(path, X[:, None]),
    "big-endian.npy": lambda path: np.save(path, X.astype(">f4")),
    "columns.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "float64.npy": lambda path: np.save(path, X.astype(np.float64)),
    "flat.npy": lambda path: np.save(path, X.reshape(12, 6)),
    "other name.npz": lambda path: np.savez(path, image=X[..., None]),
    "unnamed.npz": lambda path: np.savez(path, X),
    "packed é.npz": lambda path: np.savez_compressed(path, files=np.array([{}]), x=X),
    "a.safetensors": lambda path: safetensors.numpy.save_file({"a": X + 1, "x": X}, path),
    "npys": lambda path: folder_of(path, lambda f, n, x: np.save(f / f"frame{n}", x)),
    "npzs": lambda path: folder_of(path, lambda f, n, x: np.savez(f / str(n), x=x, label=n)),
    "sets": lambda path: folder_of(path, write_protobuf),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_gives_the_same_samples(name, tmp_path):
    WRITERS[name](tmp_path / name)
    samples = open_dataset(tmp_path / name).samples(RULES)
    np.testing.assert_array_equal([s["x"] for s in samples], X[:, None], strict=True)
    np.testing.assert_array_equal([s["x"][0] for s in samples.take([3, 10])], X[[3, 10]])


def test_a_scalar_serves_every_sample_and_other_arrays_are_noted(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, rate=np.int64(8000), labels=np.arange(12))
    rules = InputRules([*RULES.specs, TensorSpec("rate", "int64", ())])
    samples = open_dataset(tmp_path / "d.npz").samples(rules)
    assert [int(sample["rate"]) for sample in samples] == [8000] * 12
    assert "'labels'" in samples.notes()[0]
    labels = Labels("labels", samples)
    assert (labels.largest, samples.notes(labels.arrays_used)) == (11, [])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.astype(np.int64)}, "sample 0: input 'x' has dtype int64"),
        ({"x": X.astype(np.uint8)}, "does not say how those integers are scaled"),
        ({"x": X.astype(np.float64) * 1e60}, "too large for float32"),
        ({"x": X[:, :1]}, r"sample 0: input 'x' has shape \[1, 1, 3\]"),
        ({"x": X[:0]}, "no samples"),
        ({"image": X, "mask": X}, "no samples for input 'x'"),
        ({"x": np.array([{}])}, "not a plain array"),
    ],
)
def test_a_wrong_dataset_is_named(arrays, message, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path / "d.npz").samples(RULES)


def test_a_late_fault_is_found_before_any_sample_is_used(tmp_path):
    WRITERS["npys"](tmp_path / "d")
    np.save(tmp_path / "d/frame10", X[0, 0])
    with pytest.raises(InputError, match=r"frame10\.npy: input 'x' has shape"):
        open_dataset(tmp_path / "d").samples(RULES)
    rules = InputRules([TensorSpec("id", "int64", (1,))], index_limits={"id": 7})
    with pytest.raises(InputError, match="sample 7: input 'id' indexes a table"):
        open_dataset({"id": np.arange(9)}).samples(rules)
    np.save(tmp_path / "cut.npy", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-4])
    with pytest.raises(InputError, match="truncated"):
        open_dataset(tmp_path / "cut.npy")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.arange(11), "11 labels for 12 samples"),
        (np.arange(12) - 1, "sample 0 is not a class number"),
        (np.arange(12) / 2, "sample 1 is not a class number"),
        ("lables", "neither an .npy file nor an array"),
    ],
)
def test_wrong_labels_are_named(labels, message):
    with pytest.raises(InputError, match=message):
        Labels(labels, open_dataset({"x": X}).samples(RULES))


def test_reading_and_stacking_hold_one_sample_at_a_time(tmp_path):
    whole = normal(200, 8192)
    np.savez(tmp_path / "d.npz", x=whole)
    samples = open_dataset(tmp_path / "d.npz").samples(
        InputRules([TensorSpec("x", "float32", (8192,))])
    )
    tracemalloc.start()
    with Stacks() as stacks:
        for sample in samples:
            stacks.append(sample, "")
        stacks.write_npz(tmp_path / "out.npz")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        stacked = stacks.arrays()["x"]
    assert peak < whole.nbytes / 10
    np.testing.assert_array_equal(stacked, whole, strict=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["x"], whole, strict=True)


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("input:b,n h:2,b,64 c:2,b,64", "output:b,1 hn:2,b,64 cn:2,b,64", "h=hn c=cn"),
        ("x:1,4 h0:1,8 c0:1,8", "y:1,8 c_n:1,8 h_n:1,8", "h0=h_n c0=c_n"),
        ("input:a,b state:2,c,128", "output:a,1 stateN:d,e,f", "state=stateN"),
        ("input_2:1,1,257 input_3:1,2,8,2", "act:1,1,257 stack:1,2,8,2", "input_3=stack"),
        ("x:1,4 state_in:1,4", "y:1,4 state_out:1,4", "state_in=state_out"),
        (
            "ids:b,n past_key_values.0.key:b,p,8 past_key_values.0.value:b,p,8",
            "logits:b,n,9 present.0.key:b,t,8 present.0.value:b,t,8",
            "past_key_values.0.key=present.0.key past_key_values.0.value=present.0.value",
        ),
        ("input:1,3,8,8", "output:1,3,8,8", ""),
        ("image_in:1,3,8,8", "image_out:1,3,8,8", ""),
        ("a:1,4 b:1,4", "sum:1,4 product:1,4", ""),
    ],
)
def test_likely_state(inputs, outputs, pairs):
    def specs(text):
        parts = (word.split(":") for word in text.split())
        return [
            TensorSpec(n, "float32", tuple(int(d) if d.isdigit() else d for d in s.split(",")))
            for n, s in parts
        ]

    assert likely_pairs(specs(inputs), specs(outputs)) == dict(p.split("=") for p in pairs.split())
