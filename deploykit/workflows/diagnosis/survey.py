"""One walk through the model, which notes the first kernel that departs and the first NaN."""

from dataclasses import dataclass, field
from pathlib import Path

from deploykit.compiler.calls import KernelCall
from deploykit.data.tensors import Tensors
from deploykit.frontend.pieces import Piece
from deploykit.support import progress
from deploykit.workflows.diagnosis import causes
from deploykit.workflows.diagnosis.evidence import dump_step
from deploykit.workflows.diagnosis.judges import ReferenceJudge, TwinJudge, Values
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.diagnosis.walk import steps
from deploykit.workflows.judging.comparison import ROUNDING_ROOM
from deploykit.workflows.results.verify import Layer

# The first kernel past this multiple of the tolerance is blamed or, if there is none, the worst.
_CLEAR_FAULT = 10


@dataclass
class Site:
    kernel: KernelCall
    explained: causes.Explained
    severity: float = float("inf")
    reads_nan: bool = False
    piece: tuple[Piece, Tensors] | None = None
    """The part of the graph that holds the kernel, and its inputs."""


@dataclass
class Survey:
    departure: Site | None = None
    non_finite: list[Site] = field(default_factory=list)
    """Where infinities appear, up to the first NaN."""
    layers: list[Layer] = field(default_factory=list)
    unjudged: int = 0


def survey(
    setup: Setup, inputs: Tensors, on_device: bool, by_reference: bool, dump: Path | None = None
) -> Survey:
    """Judges the device's kernels or the host's, by the reference or else by the host twin."""
    found = Survey()
    inputs = {**setup.twin.initial_state, **inputs}
    values = Values(setup, inputs)
    by_twin = TwinJudge(setup)
    reference = ReferenceJudge(setup, inputs) if by_reference else None
    with progress.step("Checking each kernel", len(setup.description.running)) as advance:
        for number, step in enumerate(steps(setup, inputs)):
            operands = [o.on_device if on_device else o.on_host for o in step.operands]
            results = step.on_device if on_device else step.on_host
            piece, given, made = values.advance(step, results)
            finding = (
                by_twin(step) if not reference else piece and reference(values, piece, given, made)
            )
            found.unjudged += bool(piece and not finding)
            if finding:
                found.layers.append(
                    Layer(step.kernel.name, step.kernel.nodes, finding.error, finding.own_error)
                )
            worst = found.departure.severity if found.departure else ROUNDING_ROOM
            damaged = [operand for operand in step.operands if on_device and not operand.intact]
            if worst < _CLEAR_FAULT and damaged:
                found.departure = Site(step.kernel, causes.of_arrival(damaged[0]))
            elif worst < _CLEAR_FAULT and finding and finding.severity > worst:
                explained = causes.of_departure(
                    step, finding, operands, on_device and not reference
                )
                found.departure = Site(
                    step.kernel, explained, finding.severity, causes.has_nan(operands)
                )
            settled = found.non_finite and found.non_finite[-1].explained[0] != "overflow"
            if not settled and (
                explained_nan := causes.of_first_non_finite(step, operands, results)
            ):
                found.non_finite.append(Site(step.kernel, explained_nan))
            for site in filter(None, (found.departure, *found.non_finite)):
                if (
                    piece
                    and not site.piece
                    and {n.name for n in piece.nodes} & set(site.kernel.nodes)
                ):
                    site.piece = piece, given
            if dump:
                dump_step(dump, number, step)
            advance(1)
    return found
