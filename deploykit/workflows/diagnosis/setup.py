"""All that a diagnosis can look at."""

from dataclasses import dataclass

from deploykit.compiler.program import Description
from deploykit.device.session import Program, Session
from deploykit.frontend.preparation import Graph, Model
from deploykit.package.bundle.folder import Bundle
from deploykit.workflows.judging.comparison import Tolerance


@dataclass(frozen=True)
class Setup:
    bundle: Bundle
    graph: Graph
    model: Model | None
    """None for a bundle, which no reference runs."""
    description: Description
    device: Session
    host: Session
    twin: Program
    tolerance: Tolerance
    device_option: str | None
