"""Cuts a TFLite file at some of its tensors, so that LiteRT too runs only what those need."""

from collections.abc import Sequence
from dataclasses import replace

from deploykit.frontend.overrides import check_has_values
from deploykit.frontend.tflite.file import File, Signature, Subgraph, Tensor, read_file, unpacked
from deploykit.frontend.tflite.schema import packed


def cut_at(file: File, signature: Signature, names: Sequence[str]) -> File:
    """A file whose one signature gives those outputs or tensors. Operators keep their names."""
    subgraph = file.subgraph(signature.subgraph)
    made = {tensor.name: tensor for op in subgraph.operators for tensor in op.outputs}
    known = signature.outputs | {n: t for n, t in made.items() if n not in signature.outputs}
    check_has_values(names, list(known))
    outputs = {name: known[name] for name in names}
    kept = _needed_operators(subgraph, set(outputs.values()))
    if len(kept) < len(subgraph.operators):
        model = unpacked(file.content)
        record = model.subgraphs[signature.subgraph]
        record.operators = [record.operators[number] for number in kept]
        record.outputs = [tensor.index for tensor in dict.fromkeys(outputs.values())]
        for entry in model.signatureDefs or ():
            if entry.subgraphIndex == signature.subgraph:
                entry.outputs = []
        file = read_file(packed(model))
        cut = file.subgraph(signature.subgraph)
        pairs = zip(cut.operators, kept, strict=True)
        cut.operators[:] = [replace(op, name=subgraph.operators[n].name) for op, n in pairs]
    tensors = file.subgraph(signature.subgraph).tensors
    only = replace(
        signature,
        inputs={name: tensors[tensor.index] for name, tensor in signature.inputs.items()},
        outputs={name: tensors[tensor.index] for name, tensor in outputs.items()},
    )
    return replace(file, signatures=[only])


def _needed_operators(subgraph: Subgraph, wanted: set[Tensor]) -> list[int]:
    """One with no results is there to set a variable."""
    kept = []
    for number, operator in reversed(list(enumerate(subgraph.operators))):
        if not operator.outputs or wanted.intersection(operator.outputs):
            wanted.update(filter(None, operator.inputs))
            kept.append(number)
    return kept[::-1]
