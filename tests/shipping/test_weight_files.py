import contextlib
import itertools
import json
import struct

import numpy as np
import pytest
from helpers import DIGITS, normal
from hypothesis import given, settings
from hypothesis import strategies as st

import deploykit
from deploykit.data.params import write_params
from deploykit.frontend import weight_files
from deploykit.frontend.weight_files import read_weights, write_weights

FORMATS = weight_files._TYPES
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=9)


@st.composite
def arrays(draw, dtypes):
    dtype = np.dtype(draw(st.sampled_from(sorted(dtypes))))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
    return (raw & 1 if dtype.name == "bool" else raw).view(dtype).reshape(shape)


def bits(weights):
    return {name: (a.dtype.name, a.shape, a.tobytes()) for name, a in weights.items()}


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FORMATS, 2)))
@settings(max_examples=25)
@given(data=st.data())
def test_every_bit_survives(tmp_path_factory, source, target, data):
    weights = data.draw(
        st.dictionaries(NAMES, arrays(FORMATS[source] & FORMATS[target]), min_size=1, max_size=4)
    )
    place = tmp_path_factory.mktemp("weights")
    write_weights(place / f"a{source}", weights)
    deploykit.params_convert(place / f"a{source}", place / f"b é{target.upper()}")
    assert bits(read_weights(place / f"b é{target.upper()}")) == bits(weights)


@pytest.mark.parametrize("suffix", FORMATS)
def test_truncated_and_absurd_files_are_refused(tmp_path, suffix):
    path, weights = tmp_path / f"w{suffix}", {"a": normal(3, 2), "b": np.arange(4)}
    write_weights(path, weights)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(deploykit.InputError):
            deploykit.params_show(path)
        path.write_bytes(whole[:size] + b"\xff" * 7 + b"\x7f" + whole[size + 8 :])
        with contextlib.suppress(deploykit.InputError):
            assert deploykit.params_show(path).bytes <= len(whole)


def test_files_of_older_tvm(tmp_path):
    def old(order):
        names = (
            struct.pack(f"{order}4Q", 0xF7E58D4F05049CB7, 0, 2, 1)
            + b"m"
            + struct.pack(f"{order}Q", 1)
            + b"w"
        )
        header = f"{order}QQiiiBBHqq"
        mask = struct.pack(header, 0xDD5E40F096B4A13F, 0, 1, 0, 1, 1, 1, 1, 2, 2) + b"\1\0"
        weight = struct.pack(f"{header}f", 0xDD5E40F096B4A13F, 0, 1, 0, 1, 2, 32, 1, 1, 4, 1.5)
        (tmp_path / "old.params").write_bytes(names + struct.pack(f"{order}Q", 2) + mask + weight)
        return bits(read_weights(tmp_path / "old.params"))

    assert old("<") == old(">") == bits({"m": np.array([True, False]), "w": np.float32([1.5])})


def test_show_points_out_swapped_bytes_and_nothing_else(cli, tmp_path):
    real = {name: a for name, a in read_weights(DIGITS).items() if a.size > 15}
    real |= {f"as {d}": (normal(99) / 30).astype(d) for d in ("float16", "bfloat16", "float64")}
    real |= {"ids": np.arange(1, 50), "ones": np.ones(9, np.float32)}
    plain = {"mask": np.float32([0, -1e9, -np.inf, np.nan]), "ends": np.array([2**63 - 1] * 2)}
    write_params(tmp_path / "w.params", real | plain)
    shown = json.loads(cli("params", "show", "w.params", "--json").out)["weights"]
    assert not any(weight["looks_swapped"] for weight in shown)
    assert [shown[-2][key] for key in ("min", "max", "nans", "infinities")] == [-1e9, 0, 1, 1]
    write_params(tmp_path / "w.params", real)
    assert cli("params", "convert", "w.params", "w.npz", "--swap-bytes").status == 0
    assert cli("params", "show", "w.npz").out.count("looks byte-swapped") == len(real)


def test_a_type_that_the_other_side_lacks_is_refused(tmp_path):
    write_params(tmp_path / "w.params", {"w": np.ones(2, "float8_e5m2")})
    with pytest.raises(deploykit.InputError, match=r"\.npz has no float8_e5m2"):
        deploykit.params_convert(tmp_path / "w.params", tmp_path / "w.npz")
    assert not (tmp_path / "w.npz").exists()


@pytest.mark.parametrize(
    "command", ["params show", "verify", "build --profile=host", "export -o x"]
)
def test_the_graph_executor_s_files_say_what_to_do(cli, tmp_path, host_bundle, command):
    (tmp_path / "deploy.json").write_text('{"nodes": [], "arg_nodes": [0]}', "utf-16")
    for file in ("deploy.json", host_bundle / "model.so"):
        outcome = cli(*command.split(), file)
        assert (outcome.status, "Start again from the ONNX model" in outcome.err) == (2, True)
