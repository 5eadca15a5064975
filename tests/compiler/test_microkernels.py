"""Every row of the table, on a CPU that has its instruction. A new row is tested by being added."""

import os

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from integer_layers import Layers, add_plain_sums, quantized_layers

from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.microkernels.table import MICROKERNELS, microkernels_for
from deploykit.profile.host import why_host_cannot_run
from deploykit.profile.lookup import load_profile, shipped_profiles

# QEMU has none of these, so they run only on a host that has them.
NOT_EMULATED = ("avx512bw", "avx512vnni", "avxvnni")
EXAMPLES = int(os.environ.get("DEPLOYKIT_TEST_EXAMPLES", "6")) // 6 or 1


def first_choices(profile):
    """For stored weights, and for a product of two activations."""
    rows = microkernels_for(profile)
    return rows[0], next(row for row in rows if row.tile != "saturating")


def profile_for(row, folder):
    """Of two byte orders, the big one has more traps."""
    found = [load_profile(name) for name in shipped_profiles() if name != "host"]
    for name in {"aarch64_be", "x86_64"} & set(row.architectures):
        features = ", ".join(f"+{feature}" for feature in sorted(row.features))
        text = f"{{triple: {name}-linux-musl, features: [{features}], emulator: {{cpu: max}}}}"
        (folder / "board.yaml").write_text(text)
        found.insert(0, load_profile(folder / "board.yaml"))
    if row.feature == "zbb":
        (folder / "board.yaml").write_text(
            "{extends: riscv64, features: [+zbb], emulator: {cpu: rv64}}"
        )
        found.append(load_profile(folder / "board.yaml"))
    found = [p for p in found if p.has_own_runtime]
    suiting = [p for p in found if row in first_choices(p)]
    return min(suiting, key=lambda p: (p.toolchain.kind != "zig", p.architecture.byte_order))


def assert_exact(layers, profile, emulated):
    actual = outputs_ahead_of_time(profile, layers.model, layers.inputs, emulated)
    for name, expected in layers.expected().items():
        assert len(np.unique(expected)) > 8
        np.testing.assert_array_equal(actual[name], expected, name, strict=True)


@pytest.mark.parametrize("example", range(EXAMPLES))
@pytest.mark.parametrize("row", MICROKERNELS, ids=lambda row: row.name)
def test_the_instructions_are_exact(row, example, tmp_path):
    profile, emulated = profile_for(row, tmp_path), row.feature not in NOT_EMULATED
    if not emulated and (obstacle := why_host_cannot_run(profile)):
        pytest.skip(f"neither QEMU nor this machine has the instruction: {obstacle}")
    layers = quantized_layers([MICROKERNELS.index(row), example])
    if "x86_64" in row.architectures or row.tile in ("dot", "pairs"):
        add_plain_sums(layers)
    assert_exact(layers, profile, emulated)


def test_vnni_without_the_packing_of_wide_bytes_takes_a_narrower_row(tmp_path):
    """LLVM aborts on a 512-bit PACKSSWB without AVX512BW."""
    (tmp_path / "board.yaml").write_text("{triple: x86_64-linux-musl, features: [+avx512vnni]}")
    assert microkernels_for(load_profile(tmp_path / "board.yaml"))[0].name == "8c4_avx2"


@pytest.mark.parametrize("name", ["aarch64_be", "armeb"])
def test_pixels_of_a_few_bytes_are_summed_exactly_on_big_endian(name):
    """LLVM gathers them for the sum that a zero point of the weights needs."""
    layers = Layers(1)
    for channels, filters in [(2, 20), (3, 20), (3, 27), (4, 27), (6, 20)]:
        shapes = [(3, channels, 7, 6), (filters, channels, 3, 3)]
        window = "<pads=[1, 1, 1, 1], strides=[2, 1]>"
        layers.add_onnx("Conv", shapes, ("uint8", "uint8"), window, weight_zero=131)
    assert_exact(layers, load_profile(name), emulated=True)


def _twins():
    """Rows that differ only in their instructions have the same twin."""
    shapes = {(r.mr, r.kr, r.operands, r.lhs, r.tile): r for r in MICROKERNELS if r != r.portable()}
    return list(shapes.values())


@pytest.mark.parametrize("row", _twins(), ids=lambda row: row.name)
def test_the_portable_twin_is_exact(row, monkeypatch):
    """Its definition, which the host's side of `verify` runs."""
    backend = "deploykit.compiler.backends.cpu"
    monkeypatch.setattr(f"{backend}.microkernels_for", lambda *_: [row, MICROKERNELS[-1]])
    monkeypatch.setattr(
        f"{backend}.CpuBackend.schedule",
        lambda self, function: Scheduled(self.schedule_for_twin(function)),
    )
    assert_exact(quantized_layers(100), load_profile("host"), emulated=False)
