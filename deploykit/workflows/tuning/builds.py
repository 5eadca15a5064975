"""Cross-compiles candidates on this machine, several at a time."""

import itertools
import shutil
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from deploykit.compiler.driver import Job, compile_here, prepare_tools
from deploykit.compiler.program import Description
from deploykit.device.session import Program
from deploykit.errors import DeploykitError
from deploykit.frontend.preparation import Model
from deploykit.profile.schema import Profile
from deploykit.support.isolation import forked
from deploykit.support.processes import usable_cores
from deploykit.workflows.bundles.compilation import scratch_program

ChoicesBySite = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True, eq=False)
class Build:
    program: Program
    description: Description

    def delete(self) -> None:
        shutil.rmtree(self.program.library.parent)


class Builder:
    def __init__(self, profile: Profile, disabled: frozenset[str], folder: Path) -> None:
        self._profile = profile
        self._disabled = disabled
        self._folder = folder
        self._numbers = itertools.count()

    def build_all(self, wanted: Sequence[tuple[Model, ChoicesBySite]]) -> list[Build | Exception]:
        """Compiles each model with its choices. A failure takes its build's place in the list."""
        running = deque[Callable[[], Build]]()
        built = list[Build | Exception]()

        def finish_oldest() -> None:
            try:
                built.append(running.popleft()())
            except (DeploykitError, RuntimeError) as error:
                built.append(error)

        with ExitStack() as stack:
            for model, choices in wanted:
                if len(running) >= usable_cores():
                    finish_oldest()
                running.append(stack.enter_context(forked(self._build_function(model, choices))))
            while running:
                finish_oldest()
        return built

    def _build_function(self, model: Model, choices: ChoicesBySite) -> Callable[[], Build]:
        folder = self._folder / str(next(self._numbers))
        folder.mkdir()
        job = Job(
            model.graph,
            self._profile,
            self._disabled,
            library=folder / "model.so",
            params=folder / "model.params",
            weights=model.weights,
            choices=choices,
        )
        prepare_tools(job)
        return lambda: Build(scratch_program(job), compile_here(job, folder))
