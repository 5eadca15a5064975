"""verify at the edges of LiteRT's arithmetic: where it saturates, and where it overflows."""

import numpy as np
from tflite_files import Subgraph

import deploykit
from deploykit.frontend.tflite.operators.table import BUILT_IN


def overflowing_prelu(folder):
    """The product of two int16 values, shifted left, does not fit LiteRT's 32 bits."""
    g = Subgraph()
    x = g.input("int16", (1, 4, 4, 3), 0.001)
    slopes = g.constant([[[30000, -20000, 9000]]], "int16", 1e-5)
    g.add("PRELU", [x, slopes], ("int16", 0.001, 0))
    return g.save(folder / "prelu.tflite")


def test_an_overflow_in_litert_is_not_blamed_on_the_compiler(tmp_path):
    result = deploykit.verify(overflowing_prelu(tmp_path), profile="host")
    assert result.passed
    assert result.reference == "LiteRT without its overflows"
    assert any("overflows in operator 'PRELU:0'" in note for note in result.notes)


def test_an_overflow_in_litert_excuses_no_fault_of_ours(tmp_path, monkeypatch):
    monkeypatch.setitem(BUILT_IN, "PRELU", lambda call: call[0].apply("Identity"))
    result = deploykit.verify(overflowing_prelu(tmp_path), profile="host")
    assert (result.passed, result.reference) == (False, "LiteRT")


def test_generated_inputs_reach_the_saturation_of_a_cast(tmp_path, monkeypatch):
    def wrapping(call):
        return call[0].cast("int32")

    monkeypatch.setitem(BUILT_IN, "CAST", wrapping)
    g = Subgraph()
    g.add("CAST", [g.input("float32", (8,))], "int32")
    result = deploykit.verify(g.save(tmp_path / "cast.tflite"), profile="host")
    failed = {c.case for c in result.checks if not all(p.passed for p in c.comparisons)}
    assert failed and all(f"* {np.float64(2**34):g}" in case for case in failed)
