"""One session, on which any number of models can run. The pytest fixture hands these out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Unpack

from deploykit.data.datasets import DatasetSource
from deploykit.data.tensors import Array
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.session import Session
from deploykit.device.transports.base import Device
from deploykit.profile.lookup import load_profile
from deploykit.support.cache import running_command
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.subjects import resolve_subject
from deploykit.workflows.load import LoadedModel, loaded_in
from deploykit.workflows.options import CompileOptions
from deploykit.workflows.results.verify import VerifyResult
from deploykit.workflows.shared.cases import Inputs, given_cases
from deploykit.workflows.shared.programs import program_of


class ProfileSession:
    def __init__(self, profile: str, byte_order: str, device: Device, chosen: str | None) -> None:
        self.profile, self.byte_order = profile, byte_order
        self._device, self._chosen, self._stack = device, chosen, ExitStack()
        self._session: Session | None = None

    def run(
        self, source: PathLike, inputs: Inputs, **options: Unpack[CompileOptions]
    ) -> dict[str, Array]:
        """Runs an ONNX model or a bundle, and returns its outputs by name."""
        with resolve_subject(source, self.profile, options).as_bundle(inputs) as bundle:
            case = given_cases(inputs, bundle.manifest)[0]
            return self._opened().load(program_of(bundle)).run(case.inputs)

    @contextmanager
    def load(self, source: PathLike, **options: Unpack[CompileOptions]) -> Iterator[LoadedModel]:
        """As `deploykit.load`, in this session. Do not call `verify` inside its block."""
        subject = resolve_subject(source, self.profile, options)
        with subject.as_bundle(None) as bundle, loaded_in(self._opened(), bundle) as model:
            yield model

    def verify(
        self,
        source: PathLike,
        inputs: Inputs | None = None,
        dataset: DatasetSource | None = None,
        **options: Unpack[CompileOptions],
    ) -> VerifyResult:
        from deploykit.workflows.verify import verify

        # A pooled device serves one session at a time.
        self._release()
        return verify(
            source,
            profile=self.profile,
            inputs=inputs,
            dataset=dataset,
            device=self._chosen,
            **options,
        )

    def _opened(self) -> Session:
        self._session = self._session or self._stack.enter_context(self._device.open())
        return self._session

    def _release(self) -> None:
        self._stack.close()
        self._session = None


@contextmanager
def profile_session(profile: str, device: str | None) -> Iterator[ProfileSession]:
    target = load_profile(profile)
    with running_command(), reached(target, DeviceRequest(device)) as found:
        session = ProfileSession(profile, target.architecture.byte_order, found, device)
        try:
            yield session
        finally:
            session._release()
