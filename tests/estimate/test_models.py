"""Estimates of a whole model, in the agent and in a runner."""

import pytest
from helpers import DIGITS

from deploykit.device.counting import count_instructions
from deploykit.device.estimating import estimate_run
from deploykit.profile.lookup import load_profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of


@pytest.mark.parametrize("aot", [False, True])
def test_an_estimate_adds_up_and_repeats(aot, monkeypatch):
    profile = load_profile("armeb")
    # Enough work that the VM's own call, which is in no kernel, is a small part.
    options = {"shapes": {"image": [16, 1, 8, 8]}}
    with temporary_bundle(DIGITS, profile, options, None, aot=aot) as compiled:
        run = profile, program_of(compiled.bundle), compiled.cases[0].inputs, 120, aot
        estimate = estimate_run(*run, per_kernel=True)
        monkeypatch.setenv("MOVES_THE_STACK", "x" * 1234)
        assert estimate_run(*run, per_kernel=True) == estimate
        assert estimate.instructions == pytest.approx(count_instructions(*run), rel=0.01)
    # The core issues two instructions a cycle at most.
    assert estimate.cycles - estimate.waiting > estimate.instructions / 2
    for whole, trace in [
        (estimate.cycles, estimate.kernels),
        (estimate.instructions, estimate.kernel_instructions),
    ]:
        assert sum(span.length for span in trace.spans) == pytest.approx(whole, rel=0.1)
    for span, waiting in zip(estimate.kernels.spans, estimate.kernel_waiting.spans, strict=True):
        assert 0 <= waiting.length < span.length
