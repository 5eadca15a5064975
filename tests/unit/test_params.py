import numpy as np
import pytest
from helpers import normal
from hypothesis import given
from hypothesis import strategies as st

from deploykit.data.params import read_params, write_params
from deploykit.data.tensors import DLPACK_CODES
from deploykit.errors import InputError


@given(
    name=st.text(st.characters(codec="utf-8")),
    dtype=st.sampled_from(list(DLPACK_CODES)),
    shape=st.lists(st.integers(0, 3), max_size=4),
)
def test_round_trip(tmp_path_factory, name, dtype, shape):
    path = tmp_path_factory.mktemp("params") / "w.params"
    array = np.asarray(abs(normal(*shape)) * 20).astype(dtype)
    write_params(path, {name: array.T})
    np.testing.assert_array_equal(read_params(path)[name], array.T, strict=True)


def test_tvm_reads_what_is_written_from_big_endian_arrays(tmp_path):
    import tvm

    write_params(tmp_path / "w.params", {"w": normal(2, 3).astype(">f4")})
    loaded = tvm.runtime.load_param_dict_from_file(str(tmp_path / "w.params"))
    np.testing.assert_array_equal(loaded["w"].numpy(), normal(2, 3))


def test_every_truncation_is_refused(tmp_path):
    path = tmp_path / "w.params"
    write_params(path, {"w": normal(2, 3), "b": normal(3)})
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"w\.params"):
            read_params(path)
