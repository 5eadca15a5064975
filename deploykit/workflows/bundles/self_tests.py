"""The detections by which a release of a quantized pipeline tests itself on its device.

The reference's cannot serve. It rounds a few values otherwise, which may change the order and the
number of the boxes, and a device can only compare lists element by element. The host twin has the
device's own integers, so its list is recorded, once the reference has vouched for it.
"""

from dataclasses import replace

from deploykit.device.session import Program
from deploykit.device.twin import starting_twin
from deploykit.frontend.analysis import is_quantized
from deploykit.frontend.preparation import Model
from deploykit.support.defaults import DEFAULT_TIMEOUT
from deploykit.workflows.judging.choices import ChoiceJudge
from deploykit.workflows.judging.verdict import failed_pairs
from deploykit.workflows.suites.suite import Suite


def needs_twin(model: Model) -> bool:
    return bool(ChoiceJudge(model.graph).names) and is_quantized(model.graph)


def with_twins_choices(suite: Suite, model: Model, twin: Program) -> Suite:
    case, judge = suite.cases[0], ChoiceJudge(model.graph, lambda: model.weights)
    with starting_twin(DEFAULT_TIMEOUT) as open_twin:
        outputs = open_twin().load(twin).run(case.inputs)
    if not case.reference or failed_pairs(judge.rule(case, {}, outputs).checks):
        return suite
    return replace(suite, by_twin={name: outputs[name] for name in judge.names})
