"""What `probe` writes for a board, and what code may use of it, on CPUs that QEMU has."""

import numpy as np
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.profile.hardware import Facts
from deploykit.profile.lookup import load_profile
from deploykit.profile.writing import profile_from_facts, profile_yaml
from deploykit.toolchain.zig import Zig

BODY = """
    a = Conv(x, w) q = QuantizeLinear(a, scale) bytes = DequantizeLinear(q, scale)
    f = DequantizeLinear(i, scale) integer = Conv(bytes, f) r = QuantizeLinear(integer, large)
    half = Cast<to=10>(r) y = Mul(half, third)
"""
# Whole numbers, so that no rounding of a sum decides a quantized value.
INPUTS = {"x": normal(1, 3, 5, 5).round()}
WEIGHTS = {"w": normal(8, 3, 2, 2).round(), "i": (normal(7, 8, 1, 1) * 3).astype(np.int8)}
WEIGHTS |= {"scale": np.float32(1), "large": np.float32(1), "third": np.float16(1 / 3)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(model_of(BODY, INPUTS, **WEIGHTS), tmp_path_factory.mktemp("probed") / "m.onnx")


def written(folder, text):
    (folder / "board.yaml").write_text(text)
    return folder / "board.yaml"


def probed(folder, machine, kernel, cpuinfo):
    profile = profile_from_facts(Facts(machine, kernel, cpuinfo), "board", "the board")
    return written(folder, profile_yaml(profile))


def test_a_k1_s_code_is_right(tmp_path):
    cpuinfo = "model name\t: Spacemit(R) X60\nisa\t: rv64imafdcv_sstc"
    path = probed(tmp_path, "riscv64", "6.1.15", cpuinfo)
    # With no casts between floats and integers, on whose vectors QEMU 7.2 crashes.
    inputs = {**INPUTS, "u": (normal(3, 8) * 40).astype(np.int8)}
    weights = {"w": WEIGHTS["w"], "v": (normal(8, 9) * 40).astype(np.int8)}
    model = model_of("y = Conv(x, w) y_int = MatMulInteger(u, v)", inputs, **weights)
    model = saved(model, tmp_path / "m.onnx")
    assert deploykit.verify(model, profile=path, inputs=inputs, aot=True).passed


def test_zba_and_zbb_save_instructions(model, tmp_path):
    path = probed(tmp_path, "riscv64", "6.8.0", "isa\t: rv64imafdc_zba_zbb")
    own, plain = (
        deploykit.verify(model, profile=profile, inputs=INPUTS, aot=True, instructions=True)
        for profile in (path, "riscv64")
    )
    assert own.passed
    assert own.instructions < plain.instructions


def test_a_pi_5_with_a_32_bit_system(model, tmp_path):
    """Big-endian, to share an agent with other tests."""
    path = probed(tmp_path, "armv7b", "6.1.47", "Features\t: fp asimd\nCPU part\t: 0xd0b")
    assert load_profile(path).cpu == "cortex-a76"
    assert deploykit.verify(model, profile=path, inputs=INPUTS).passed


def test_float16_on_a_cortex_a8_unless_its_instructions_are_asked_for(model, tmp_path):
    text = "extends: armeb\nemulator: {cpu: cortex-a8}\n"
    assert deploykit.verify(model, profile=written(tmp_path, text), inputs=INPUTS).passed
    asking = written(tmp_path, f"{text}features: [+fp16]")
    with pytest.raises(deploykit.DeviceError, match="SIGILL"):
        deploykit.bench(model, profile=asking, inputs=INPUTS)
    assert Zig(load_profile(asking)).identity == Zig(load_profile("armeb")).identity


def test_sve_is_never_generated(model, tmp_path):
    text = "triple: aarch64-linux-musl\ncpu: neoverse-n2\nfeatures: [+sve]\n"
    path = written(tmp_path, text + "emulator: {cpu: 'max,sve=off,sme=off'}")
    assert deploykit.verify(model, profile=path, inputs=INPUTS).passed
