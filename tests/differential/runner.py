"""Compiles and runs many small models in one session, and says how each fared."""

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


@dataclass(frozen=True)
class Outcome:
    status: str
    """passed, refused, wrong or crashed."""
    detail: str = ""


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
    def __init__(self, profile, aot=False):
        super().__init__()
        self._request = DeviceRequest(timeout=_SECONDS, aot=aot)
        self.profile, self._session = load_profile(profile), None

    def run(self, model, inputs, judge):
        """`judge` takes the outputs, and says what is wrong with them, if anything is."""
        try:
            fault = judge(self.outputs(model, inputs))
        except InputError as error:
            return Outcome("refused", error.message.partition(".onnx: ")[2] or error.message)
        except DeploykitError as error:
            self.close()
            self._session = None
            return Outcome("crashed", error.message)
        except Exception as error:
            return Outcome("crashed", repr(error))
        return Outcome("wrong", fault) if fault else Outcome("passed")

    def outputs(self, proto, inputs):
        with tempfile.TemporaryDirectory() as folder:
            path, library, params = (Path(folder, f"m.{end}") for end in ("onnx", "so", "params"))
            path.write_bytes(proto.SerializeToString())
            model = prepare_model(path, {})
            job = Job(model.graph, self.profile, frozenset(), params=params, weights=model.weights)
            if self._request.aot:
                most = _bounds(model.graph.inputs, inputs)
                job = replace(job, plan=Path(folder, "plan"), max_shapes=most)
            else:
                job = replace(job, library=library)
            found = attempt(job, _SECONDS)
            inputs = check_inputs(inputs, model.graph.inputs, found.max_sizes, "inputs")
            loaded = self._opened().load(scratch_program(job))
            outputs = loaded.run(inputs)
            loaded.release()
            return outputs

    def _opened(self):
        if self._session is None:
            device = self.enter_context(reached(self.profile, self._request))
            self._session = self.enter_context(device.open())
        return self._session
