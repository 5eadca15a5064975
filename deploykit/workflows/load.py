"""The load verb: a model that is loaded once, and run many times."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Unpack

from deploykit.data.tensors import Array
from deploykit.device.link import LinkError
from deploykit.device.selection import reached
from deploykit.device.session import Session
from deploykit.errors import InputError
from deploykit.package.bundle.folder import Bundle
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.subjects import check_threads, resolve_subject
from deploykit.workflows.options import Options
from deploykit.workflows.results.build import Tensor
from deploykit.workflows.shared.cases import input_rules
from deploykit.workflows.shared.programs import program_of


class LoadedModel:
    """A model on a device, as `deploykit.load` gives it. Use it from one thread at a time."""

    def __init__(self, bundle: Bundle, session: Session) -> None:
        manifest = bundle.manifest
        self.profile = manifest.profile.name
        self.device = session.device
        self.inputs = tuple(Tensor(s.name, s.dtype, s.shape) for s in manifest.inputs)
        self.outputs = tuple(Tensor(s.name, s.dtype, s.shape) for s in manifest.outputs)
        self._rules = input_rules(manifest)
        self._model = session.load(program_of(bundle))
        self._is_fresh = True
        self._is_open = True

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Runs once, and gives the outputs by name, but for a state that grows.

        State is carried from the run before. An array that is given for one takes its place.
        """
        self._check_open()
        if not isinstance(inputs, Mapping):
            names = ", ".join(f"'{spec.name}': ..." for spec in self._rules.streamed)
            raise InputError("run takes arrays by name", f"Write it as run({{{names}}}).")
        arrays = self._rules.checked(inputs, "inputs")
        outputs = self._model.step(self._rules.afresh(arrays) if self._is_fresh else arrays)
        self._is_fresh = False
        return outputs

    def reset(self) -> None:
        """Has the next run start from the initial state."""
        self._check_open()
        self._model.reset()
        self._is_fresh = True

    def _check_open(self) -> None:
        if not self._is_open:
            raise InputError("the model is no longer loaded", "Use it inside its 'with' block.")


@contextmanager
def loaded_in(session: Session, bundle: Bundle) -> Iterator[LoadedModel]:
    """The session may go on afterwards. If the block raises, it may be broken, and is not asked."""
    model = LoadedModel(bundle, session)
    try:
        yield model
    finally:
        model._is_open = False
    # The block may have caught the loss of the device, which freed the model with it.
    with suppress(LinkError):
        model._model.release()


@contextmanager
def load(
    source: PathLike,
    *,
    profile: PathLike | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> Iterator[LoadedModel]:
    """Loads a model or a bundle on a device, for as long as the `with` block lasts."""
    check_threads(threads)
    subject = resolve_subject(source, profile, options)
    with (
        reached(subject.profile, subject.request) as device,
        subject.as_bundle(None) as bundle,
        device.open() as session,
    ):
        session.use_threads(threads)
        with loaded_in(session, bundle) as model:
            yield model
