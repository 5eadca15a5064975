"""A quick slice of scripts/random_graphs.py, and proof that it can fail."""

from collections import Counter

from differential.recipes import RECIPES
from differential.runner import Runner
from differential.trial import outcome_of, random_graph, shrunk
from helpers import model_of, normal

from deploykit.compiler.operators import registry
from deploykit.package import aot


def test_seeded_graphs(profile):
    first = 0 if profile == "host" else 50
    with Runner(profile, also_aot=True) as runner:
        outcomes = {
            seed: outcome_of(random_graph(seed), runner) for seed in range(first, first + 25)
        }
    assert {s: o for s, o in outcomes.items() if o.status in ("wrong", "crashed")} == {}
    assert Counter(outcome.status for outcome in outcomes.values())["passed"] >= 22
    # Some sizes depend on the data, and --aot is given no bounds for those.
    assert sum(bool(outcome.aot_refusal) for outcome in outcomes.values()) <= 8


def test_a_fault_of_aot_alone_is_found(monkeypatch):
    write_data = aot._write_data

    def negating(path, arrays, *others):
        return write_data(path, [-array for array in arrays], *others)

    monkeypatch.setattr(aot, "_write_data", negating)
    x, w = normal(3), normal(3, seed=1)
    model = model_of("y = Add(x, w)", {"x": x}, w=w)
    with Runner("host", also_aot=True) as runner:
        outcome = runner.run(model, {"x": x}, lambda o: "y" if (o["y"] != x + w).any() else None)
    assert (outcome.status, outcome.detail) == ("wrong", "with --aot, y")


def test_every_converter_has_a_recipe():
    # Each of these is part of another's recipe, or is beyond ONNX Runtime and has ONNX's own cases.
    elsewhere = """
        ConcatFromSequence Constant DequantizePacked Expm1 Log1p Optional
        OptionalGetElement OptionalHasElement
        SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    """
    # Only the graph passes make the operators of our own domain, from those of the recipes.
    converted = {name for domain, name in registry._CONVERTERS if domain != "deploykit"}
    assert converted - RECIPES.keys() == set(elsewhere.split())


def test_a_planted_fault_is_found_and_shrunk_to_its_node(monkeypatch):
    monkeypatch.setitem(registry._CONVERTERS, ("", "Cos"), lambda c, node: c.apply("Sin", node[0]))
    graphs = (random_graph(seed, "Cos") for seed in range(100))
    with Runner("host") as runner:
        large = (graph for graph in graphs if len(graph.steps) > 3)
        graph = next(graph for graph in large if outcome_of(graph, runner).status == "wrong")
        small, outcome = shrunk(graph, runner)
    assert ([node.op_type for node in small.model().graph.node], outcome.status) == (
        ["Cos"],
        "wrong",
    )
