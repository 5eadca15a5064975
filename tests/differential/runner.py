"""Compiles and runs many small models in one session a runner, and says how each fared."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from deploykit import DeploykitError, InputError
from deploykit.compiler.driver import Job, attempt
from deploykit.data.input_rules import check_inputs
from deploykit.device.selection import DeviceRequest, reached
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile
from deploykit.workflows.bundles.compilation import scratch_program

_SECONDS = 300
# The oracle holds float16 to sums in float32. Those in float16 have a rule and tests of their own.
_DISABLED = frozenset({"Float16"})
_AOT_REFUSAL = "cannot be compiled with --aot"


@dataclass(frozen=True)
class Outcome:
    status: str
    """passed, refused, wrong or crashed."""
    detail: str = ""
    aot_refusal: str = ""
    """Why --aot refused a model that passed in the VM."""


def _bounds(specs, inputs):
    """Above the real sizes, so that a static plan cannot pass by using its bounds."""
    inputs = check_inputs(inputs, specs, {}, "inputs")
    return {
        spec.name: tuple(
            size + 3 * isinstance(dim, str)
            for dim, size in zip(spec.shape, inputs[spec.name].shape, strict=True)
        )
        for spec in specs
        if any(isinstance(dim, str) for dim in spec.shape)
    }


class Runner(ExitStack):
    """Runs each model in the VM and, with `also_aot`, ahead of time from the same lowering."""

    def __init__(self, profile, also_aot=False):
        super().__init__()
        self.profile = load_profile(profile)
        self._also_aot = also_aot and self.profile.gpu is None
        self._sessions = {}

    def run(self, proto, inputs, judge):
        """`judge` takes the outputs, and says what is wrong with them, if anything is."""
        if not self._also_aot:
            return self._outcome(lambda: judge(self.outputs(proto, inputs)))
        with tempfile.TemporaryDirectory() as folder:
            compiled = []
            outcome = self._outcome(
                lambda: compiled.extend(self._compile(proto, inputs, folder, with_plan=True))
            )
            if outcome.status == "refused" and _AOT_REFUSAL in outcome.detail:
                in_vm = self._outcome(lambda: judge(self.outputs(proto, inputs)))
                return _combined(in_vm, outcome)
            if outcome.status != "passed":
                return outcome
            job, checked = compiled
            in_vm = self._outcome(lambda: judge(self._execute(replace(job, plan=None), checked)))
            return _combined(in_vm, self._outcome(lambda: judge(self._execute(job, checked))))

    def outputs(self, proto, inputs):
        """Those of the VM."""
        with tempfile.TemporaryDirectory() as folder:
            return self._execute(*self._compile(proto, inputs, folder, with_plan=False))

    def _outcome(self, find_fault):
        try:
            fault = find_fault()
        except InputError as error:
            return Outcome("refused", error.message.partition(".onnx: ")[2] or error.message)
        except DeploykitError as error:
            self.close()
            self._sessions.clear()
            return Outcome("crashed", error.message)
        except Exception as error:
            return Outcome("crashed", repr(error))
        return Outcome("wrong", fault) if fault else Outcome("passed")

    def _compile(self, proto, inputs, folder, with_plan):
        """The finished job, and the inputs as it takes them."""
        path, library, params = (Path(folder, f"m.{end}") for end in ("onnx", "so", "params"))
        path.write_bytes(proto.SerializeToString())
        model = prepare_model(path, {})
        job = Job(
            model.graph, self.profile, _DISABLED, library, params=params, weights=model.weights
        )
        if with_plan:
            most = _bounds(model.graph.inputs, inputs)
            job = replace(job, plan=Path(folder, "plan"), max_shapes=most)
        found = attempt(job, _SECONDS)
        return job, check_inputs(inputs, model.graph.inputs, found.max_sizes, "inputs")

    def _execute(self, job, inputs):
        """Runs the job's static plan if it has one, and otherwise its library."""
        loaded = self._session(aot=bool(job.plan)).load(scratch_program(job))
        outputs = loaded.run(inputs)
        loaded.release()
        return outputs

    def _session(self, aot):
        if aot not in self._sessions:
            request = DeviceRequest(timeout=_SECONDS, aot=aot)
            device = self.enter_context(reached(self.profile, request))
            self._sessions[aot] = self.enter_context(device.open())
        return self._sessions[aot]


def _combined(in_vm, ahead_of_time):
    if in_vm.status != "passed" or ahead_of_time.status == "passed":
        return in_vm
    if ahead_of_time.status == "refused":
        return Outcome("passed", aot_refusal=ahead_of_time.detail)
    return Outcome(ahead_of_time.status, f"with --aot, {ahead_of_time.detail}")
