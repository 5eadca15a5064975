"""What this machine's QEMU tells of a run: its instructions and, on a known core, its cycles."""

from dataclasses import dataclass, field

from deploykit.data.tensors import Tensors
from deploykit.device.counting import counting_session
from deploykit.device.estimating import Estimate, estimate_run
from deploykit.device.selection import DeviceRequest
from deploykit.device.session import Program
from deploykit.device.tracing import Trace, traced_runs
from deploykit.errors import DeploykitError, ToolError
from deploykit.estimate.accuracy import measured_error
from deploykit.estimate.cores import find_core, why_no_core
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile
from deploykit.profile.sysfs import board_figures, has_other_cores
from deploykit.support import progress
from deploykit.workflows.results.bench import TimeEstimate

_CLOCK_TOLERANCE = 0.05


@dataclass(frozen=True)
class Simulation:
    """What could not be had is None."""

    instructions: int | None = None
    kernel_instructions: Trace | None = None
    estimate: TimeEstimate | None = None
    by_kernel: Estimate | None = None
    why_no_estimate: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass
class Simulator:
    """For one program and its inputs. Each run is in a session of its own, so figures repeat."""

    program: Program
    inputs: Tensors
    request: DeviceRequest
    _runs: dict[tuple[Profile, int], Estimate] = field(default_factory=dict)

    def in_place_of(self, board: Profile, threads: int) -> Simulation:
        """For an emulated device, whose own times say nothing."""
        try:
            if find_core(board):
                return self._estimated(board, threads)
            instructions, by_kernel = self._counted(board)
        except ToolError as error:
            cause = f"Instructions were not counted: {error.message}."
            return Simulation(why_no_estimate=cause, warnings=(cause,))
        return Simulation(instructions, by_kernel, why_no_estimate=why_no_core(board))

    def beside(self, board: Profile, threads: int, facts: Facts) -> Simulation:
        """For a real device, whose times stand whatever happens here."""
        core = find_core(board)
        if core is None:
            return Simulation(why_no_estimate=why_no_core(board))
        told = board_figures(facts, board.cpu)
        stated = board.model_dump(exclude_defaults=True)
        try:
            found = self._estimated(Profile.model_validate(told | stated), threads)
        except DeploykitError as error:
            return Simulation(why_no_estimate=f"There is no estimate: {error.message}.")
        warnings = list(found.warnings)
        if has_other_cores(facts, board.cpu):
            warnings.append(
                f"The estimate is for the {core.title}, and the device has other cores."
            )
        clock = told.get("clock_mhz")
        if clock and board.clock_mhz and abs(board.clock_mhz / clock - 1) > _CLOCK_TOLERANCE:
            warnings.append(
                f"The estimate is for {board.clock_mhz:g} MHz, and the device's clock is {clock}."
            )
        return Simulation(
            estimate=found.estimate, by_kernel=found.by_kernel, warnings=tuple(warnings)
        )

    def _estimated(self, board: Profile, threads: int) -> Simulation:
        at_once = min(threads, board.cores or threads)
        alone, shared = self._run(board, 1), self._run(board, at_once)
        ms = shared.cycles / (1000 * board.clock_mhz) if board.clock_mhz else None
        error = measured_error(shared.core)
        estimate = TimeEstimate(
            core=shared.core.name,
            cycles=alone.cycles,
            ms=ms,
            runs_per_second=1000 / ms if ms else None,
            clock_mhz=board.clock_mhz,
            cores=board.cores,
            threads=at_once,
            elapsed_cycles=shared.cycles,
            waiting_cycles=shared.waiting,
            median_error=error.median,
            ninth_decile_error=error.ninth_decile,
            published_times=error.figures,
            published_times_of_core=error.core_figures,
        )
        warnings = []
        if at_once < threads:
            warnings.append(f"{board.name} has {at_once} core(s), so only that many threads count.")
        if at_once > 1 and not board.cores:
            warnings.append(f"{board.name} has no 'cores', so each thread is taken to have one.")
        return Simulation(
            alone.instructions, alone.kernel_instructions, estimate, shared, None, tuple(warnings)
        )

    def _run(self, board: Profile, threads: int) -> Estimate:
        if (board, threads) not in self._runs:
            run = self.program, self.inputs, self.request.timeout, self.request.aot
            with progress.step(f"Estimating the time on {board.name}"):
                found = estimate_run(board, *run, threads=threads, per_kernel=True)
            self._runs[board, threads] = found
        return self._runs[board, threads]

    def _counted(self, board: Profile) -> tuple[int, Trace]:
        with (
            counting_session(board, self.request.timeout, self.request.aot) as session,
            progress.step("Counting instructions"),
        ):
            model = session.load(self.program)
            model.set_inputs(self.inputs)
            model.invoke()
            return int(model.measure_run()), traced_runs(model, 1)[0]
