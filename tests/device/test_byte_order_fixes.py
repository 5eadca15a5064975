"""Each byte-order fix is needed: an agent built without it fails on big-endian."""

import functools

import pytest
from helpers import DIGITS, open_session

import deploykit
from deploykit.device.transports import local
from deploykit.errors import DeviceError
from deploykit.runtime.agent import build_agent
from deploykit.runtime.patches import PATCHES
from deploykit.workflows.bundles.subjects import open_bundle_for
from deploykit.workflows.shared.cases import recorded_case
from deploykit.workflows.shared.programs import program_of


@pytest.fixture
def undo(monkeypatch):
    def without(name):
        others = [patch for patch in PATCHES if patch.name != name]
        assert len(others) == len(PATCHES) - 1
        monkeypatch.setattr(local, "build_agent", functools.partial(build_agent, patches=others))

    return without


@pytest.fixture(scope="module")
def bundle_by_kernel(tmp_path_factory):
    """Its VM calls each kernel, and so holds shapes and types as constants."""
    output, passes = tmp_path_factory.mktemp("bundle") / "digits", ["StaticPlanBlockMemory"]
    return deploykit.build(DIGITS, profile="armeb", output=output, disabled_passes=passes).bundle


@pytest.mark.parametrize("fix", ["vm-section-sizes", "vm-constant-types"])
def test_no_bytecode_with_constants_loads_without(undo, fix, bundle_by_kernel):
    assert deploykit.verify(bundle_by_kernel).passed
    undo(fix)
    with pytest.raises(DeviceError):
        deploykit.verify(bundle_by_kernel)


def test_times_are_nonsense_without_the_timer_fix(undo, digits_bundle):
    def times_are_plausible():
        bundle = open_bundle_for(digits_bundle, None)
        with open_session("armeb") as session:
            model = session.load(program_of(bundle))
            model.set_inputs(recorded_case(bundle).inputs)
            return all(1e-9 < seconds < 600 for seconds in model.time(1, 5))

    assert times_are_plausible()
    undo("timer-byte-order")
    assert not times_are_plausible()
