"""Chooses the cases for a model, and has the reference answer them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from deploykit.data.tensors import Array, is_float
from deploykit.frontend import graphs
from deploykit.frontend.analysis import coarsest_floats, is_quantized
from deploykit.frontend.formats import Source
from deploykit.frontend.half_sums import with_half_sums_marked
from deploykit.frontend.loading import load_model
from deploykit.frontend.pipeline.heads import decoding_values
from deploykit.frontend.preparation import Graph
from deploykit.frontend.runner import ReferenceFailure, Runner
from deploykit.frontend.translated import EXACT, OwnRuntime, Translated, is_marked
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.coverage import gaps
from deploykit.reference.coverage.changes import Candidate, InputSpace
from deploykit.reference.coverage.corpus import Corpus, Trial
from deploykit.reference.coverage.search import Search
from deploykit.reference.coverage.selection import select
from deploykit.reference.coverage.tracing import Tracer
from deploykit.reference.float64 import Float64Reference
from deploykit.reference.inner_values import run_watching, sample
from deploykit.reference.interpreter import Interpreter
from deploykit.reference.onnx_runtimes import Reference
from deploykit.reference.rounding import local_noise, rounding_noise
from deploykit.workflows.judging.exactness import Float64Judge, has_half_sums
from deploykit.workflows.shared.cases import Case, answered, generated_cases
from deploykit.workflows.suites.scenes import scene_cases
from deploykit.workflows.suites.suite import InnerValue, Suite
from deploykit.workflows.suites.vouching import Departures, TranslationInFloat64, vouch

# What may be spent on cases beyond the necessary, in multiplications: seconds under QEMU.
_SPARE_WORK = 5 * 10**8
_MOST_SPARE_CASES = 6
# A quantized model's inner values are kept whole: for the first case, and for the others together.
_FIRST_CASE_BYTES = 128 * 2**20
_OTHER_CASES_BYTES = 4 * 2**20


def single_case(source: Source, manifest: Manifest, given: Sequence[Case] | None) -> Suite:
    """For a model that is only to be run."""
    try:
        reference = _reference(source, manifest)
        if given:
            return Suite([answered(case, reference) for case in given], reference.name)
        return Suite(generated_cases(manifest, reference, 1), reference.name)
    except ReferenceFailure as failure:
        return _unanswered(manifest, given, failure)


def plan(
    source: Source,
    graph: Graph,
    manifest: Manifest,
    given: Sequence[Case] | None,
    inner: Sequence[InnerValue],
) -> Suite:
    """The `given` cases, or generated ones that exercise as much of the model as can be found."""
    try:
        planner = _Planner(source, graph, manifest)
        suite = planner.given(given, inner) if given else planner.generated(inner)
    except ReferenceFailure as failure:
        return _unanswered(manifest, given, failure)
    if isinstance(source, Translated):
        suite = replace(suite, notes=[*source.runtime.notes, *suite.notes])
        if not suite.judge:
            # Nothing has vouched for the translation, in which the noise would be measured.
            return suite
    if not planner.is_coarse:
        return suite
    pairs = [(case.inputs, case.reference) for case in suite.cases]
    if isinstance(source, Translated):
        # How far the translation is from the reference must not count as noise.
        interpreter = Interpreter(source.model)
        pairs = [(inputs, interpreter.run(inputs)) for inputs, _ in pairs]
    noises = rounding_noise(planner.model, pairs)
    cases = [replace(case, noise=noise) for case, noise in zip(suite.cases, noises, strict=True)]
    return replace(suite, cases=cases)


def _reference(source: Source, manifest: Manifest) -> Runner:
    if isinstance(source, Translated):
        return source.runtime
    return Reference(source, manifest.output_names)


def unmeasured_gaps(graph: Graph | None, cases: Sequence[Case]) -> list[str]:
    """What can be told without following the cases through the graph."""
    names = cases[0].reference
    found = [gaps.output_gap(name, [case.reference[name] for case in cases]) for name in names]
    for body in graphs.all_graphs(graph.proto.graph) if graph else ():
        found += [
            f"it is not known whether both branches of {graphs.describe(node)} ran"
            for node in body.node
            if node.op_type == "If"
        ]
    return list(filter(None, found))


def _unanswered(
    manifest: Manifest, given: Sequence[Case] | None, failure: ReferenceFailure
) -> Suite:
    note = f"No reference could run the model ({failure}). Real inputs may help: use --inputs."
    return Suite(given or generated_cases(manifest, None), None, not given, failure=note)


class _Planner:
    def __init__(self, source: Source, graph: Graph, manifest: Manifest) -> None:
        self._reference = _reference(source, manifest)
        self._translated = source if isinstance(source, Translated) else None
        if isinstance(source, Translated):
            self.model = source.model
        else:
            self.model = load_model(source) if isinstance(source, Path) else source
        self.is_coarse = is_quantized(graph)
        """Whether it is judged by its rounding noise, and kernel by kernel."""
        if has_half_sums(manifest, graph):
            self.model, self.is_coarse = with_half_sums_marked(self.model), True
        self._graph = graph
        self._manifest = manifest
        self._space = InputSpace(manifest.inputs, manifest.index_limits, manifest.max_sizes)
        self._float64: Float64Reference | None = None
        with suppress(ReferenceFailure):
            evaluation = TranslationInFloat64 if self._translated else Float64Reference
            self._float64 = evaluation(self.model, manifest.output_names)

    def given(self, given: Sequence[Case], inner: Sequence[InnerValue]) -> Suite:
        cases = [answered(case, self._reference) for case in given]
        if not self._float64:
            return self._unmeasured(cases, False)
        tracer = self._tracer(self._float64)
        trials = [Trial(Candidate(c.inputs, c.name), tracer.trace(c.inputs)) for c in cases]
        if not all(trial.trace.outputs for trial in trials):
            return self._unmeasured(cases, False)
        probes = [trial.trace for trial in trials]
        if any(tracer.dependences.operands[step][0].sizes for step in tracer.choices):
            probes += [tracer.trace(case.inputs) for case in generated_cases(self._manifest, None)]
        coverage = gaps.Coverage(tracer, gaps.required_goals(tracer, probes), searched=False)
        return self._measured(self._float64, coverage, cases, trials, inner)

    def generated(self, inner: Sequence[InnerValue]) -> Suite:
        """Raises ReferenceFailure if the reference accepts no inputs that were tried."""
        try:
            seeds = generated_cases(self._manifest, self._reference)
        except ReferenceFailure:
            # The search may yet find a branch that works.
            seeds = generated_cases(self._manifest, None)
        cases, trials = [], []
        if self._float64:
            tracer = self._tracer(self._float64)
            scenes = []
            if self._manifest.steps.of_kind("boxes"):
                work = tracer.trace(seeds[0].inputs).work
                scenes = scene_cases(self.model, self._manifest, seeds[0], work)
                seeds = [*scenes, *seeds[: 1 if scenes else None]]
            corpus = Corpus(tracer, [Candidate(s.inputs, s.name) for s in seeds])
            spare_cases = min(_SPARE_WORK // max(corpus.work, 1), _MOST_SPARE_CASES)
            search = Search(corpus, self._space)
            search.run(spare_cases)
            for trial in select(corpus, search, spare_cases, is_picture=bool(scenes)):
                if case := self._answered(trial, trial not in corpus.seeds):
                    cases.append(case)
                    trials.append(trial)
            if cases:
                coverage = gaps.Coverage(tracer, corpus.goals, searched=True)
                return self._measured(self._float64, coverage, cases, trials, inner)
        return self._unmeasured(generated_cases(self._manifest, self._reference), True)

    def _tracer(self, float64: Float64Reference) -> Tracer:
        tracer = Tracer(float64.interpreter, self._manifest.inputs)
        values = tracer.dependences.values
        for name in self._manifest.steps.constant_outputs:
            values[name] = replace(values[name], inputs=frozenset())
        return tracer

    def _answered(self, trial: Trial, searched: bool) -> Case | None:
        inputs = trial.candidate.inputs
        with suppress(ReferenceFailure):
            if trial.trace.outputs:
                outputs = self._reference.run(inputs)
                return Case(trial.candidate.name, inputs, outputs, searched=searched)
        return None

    def _unmeasured(self, cases: Sequence[Case], generated: bool) -> Suite:
        return Suite(
            cases,
            self._reference.name,
            generated,
            unexercised=unmeasured_gaps(self._graph, cases),
            unexercised_by_first=unmeasured_gaps(self._graph, cases[:1]),
            notes=["The reference cannot run this model node by node, so only outputs are judged."],
        )

    def _measured(
        self,
        float64: Float64Reference,
        coverage: gaps.Coverage,
        cases: Sequence[Case],
        trials: Sequence[Trial],
        inner: Sequence[InnerValue],
    ) -> Suite:
        traces = [trial.trace for trial in trials]
        forced = self.is_coarse
        values = coverage.tracer.dependences.values
        # A value inside a function has no name that the compiler and the reference must share.
        named = {name for node in self.model.graph.node for name in node.output} & values.keys()
        # Which elements a sample takes depends on the shape, which rounding must not decide.
        named = {name for name in named if not values[name].shaped_by}
        if not forced:
            named -= set(self._manifest.output_names)
        inner = [value for value in inner if value.name in named]
        names = [value.name for value in inner]
        hidden = [] if forced else sorted(named.intersection(coverage.hidden_values(traces)))
        hidden = [name for name in hidden if name not in names]
        if self._manifest.steps.of_kind("boxes"):
            # The scores that it thresholds are a kernel's results, since it also gathers them.
            hidden = [name for name in hidden if name not in decoding_values(self.model)]
        names += hidden
        count = max(1, _SPARE_WORK // max(traces[0].work, 1))
        notes, reference = coverage.notes(traces), self._reference.name
        runtime = self._translated.runtime if self._translated else None
        departures = [self._departures(float64, case) for case in cases]
        mistranslated = next(filter(None, (each.mistranslated for each in departures)), None)
        if not mistranslated and (overflowed := [n for d in departures for n in d.overflowed]):
            notes.append(
                f"{reference}'s integer kernel overflows in {self._maker(overflowed[0])}, where "
                "its float kernel agrees with deploykit."
            )
            reference += " without its overflows"
            runtime = None
            cases = [replace(c, reference=float64.interpreter.run(c.inputs)) for c in cases]
        watched = self._with_inside(float64.interpreter, runtime, cases[:count], names, forced)
        if mistranslated:
            notes.append(
                f"deploykit's translation of {self._maker(mistranslated)} differs from "
                f"{reference}, so nothing is allowed for rounding."
            )
            watched = [replace(c, inside=c.inside and replace(c.inside, noise={})) for c in watched]
        # What a format defines to the bit, in integers alone, has no rounding to judge.
        is_exact = self._translated and not any(trace.has_floats for trace in traces)
        return Suite(
            cases=[*watched, *cases[len(watched) :]],
            reference=reference,
            generated=coverage.searched,
            unexercised=coverage.unexercised(traces),
            unexercised_by_first=replace(coverage, searched=False).unexercised(traces[:1]),
            notes=notes,
            inner=inner,
            hidden=hidden,
            inner_precisions=coarsest_floats(self._graph, names),
            forced=forced,
            judge=None if mistranslated or is_exact else Float64Judge(float64, forced),
            mistranslated=mistranslated,
        )

    def _departures(self, float64: Float64Reference, case: Case) -> Departures:
        if not self._translated:
            return Departures()
        return vouch(self._translated, self._graph, float64, case.inputs)

    def _maker(self, value: str) -> str:
        node = next(node for node in self.model.graph.node if value in node.output)
        return f"operator '{node.name}'"

    def _with_inside(
        self,
        interpreter: Interpreter,
        runtime: OwnRuntime | None,
        cases: Sequence[Case],
        names: Sequence[str],
        whole: bool,
    ) -> list[Case]:
        """The first few cases, with the inner values of `runtime`, or else of the interpreter."""
        insides: list[Case] = []
        sizes: list[int] = []
        nodes = self.model.graph.node
        exact = {name for node in nodes if is_marked(node, EXACT) for name in node.output}
        for case in cases if names else ():
            theirs = runtime.values(case.inputs) if runtime else {}
            _, found = run_watching(
                interpreter, case.inputs, {*names, *theirs}, whole, forced=theirs
            )
            found = {**found, **{n: a if whole else sample(a) for n, a in theirs.items()}}
            values = {
                name: array
                for name, array in found.items()
                if name in names and (name in exact or _is_comparable(array, whole))
            }
            sizes.append(sum(array.nbytes for array in values.values()))
            if whole and (sizes[0] > _FIRST_CASE_BYTES or sum(sizes[1:]) > _OTHER_CASES_BYTES):
                break
            insides.append(Case(f"{case.name}, inside", case.inputs, values))
        if whole:
            pairs = [(case.inputs, case.reference) for case in insides]
            noises = local_noise(self.model, pairs, is_translation=bool(self._translated))
            insides = [replace(c, noise=noise) for c, noise in zip(insides, noises, strict=True)]
        return [replace(c, inside=inside) for c, inside in zip(cases, insides, strict=False)]


def _is_comparable(array: Array, is_quantized: bool) -> bool:
    """Other integers are indices, in which a tie may go either way."""
    is_steps = is_quantized and array.dtype.kind in "iu" and array.dtype != "int64"
    return is_float(array.dtype.name) or is_steps
